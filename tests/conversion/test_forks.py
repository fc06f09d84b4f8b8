"""Checkpoints that forks of the authors' code saved, against what that code computed. See tests/reference/README.md."""

import shutil
import sys
from argparse import Namespace
from types import ModuleType

import numpy as np
import pytest
import torch
from helpers import REFERENCE, cli_error, close, expected_arrays, run_cli
from synthetic_bundle import write_bundle
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

import transformers_xl as xl
from transformers_xl.conversion.tensor_bundle import read_bundle

ENGLISH = REFERENCE / "txl-pt/test.txt"
CORPORA = {
    **dict.fromkeys(["txl-nvidia-2019", "txl-nvidia-2024", "txl-nvidia-untied", "txl-nvidia-tf"], ENGLISH),
    **{case: REFERENCE / case / "test.txt" for case in ("txl-chinese", "txl-finnish")},
}


@pytest.mark.parametrize("case", [*CORPORA, "txl-nvidia-bpe"])
@torch.no_grad()
def test_a_fork_computes_what_its_own_code_computed(case, tmp_path):
    is_tensorflow = (REFERENCE / case / "model").is_dir()
    xl.convert(REFERENCE / case, tmp_path, mem_len=8 if is_tensorflow else None)
    model, expected, mems = AutoModelForCausalLM.from_pretrained(tmp_path), expected_arrays(case), None
    for segment in ("seg0", "seg1", "seg2"):
        output = model(expected[f"{segment}_input_ids"], shift_labels=expected[f"{segment}_targets"], mems=mems)
        mems = output.mems
        if is_tensorflow:
            close(output.loss, expected[f"{segment}_loss"], 1e-5)
        else:
            close(output.losses, expected[f"{segment}_nll"], 1e-5)
    if case in CORPORA:
        corpus = xl.Corpus.from_file(CORPORA[case], AutoTokenizer.from_pretrained(tmp_path))
        assert corpus[:].tolist() == expected["test_ids"].tolist()


def test_nvidias_sub_words_keep_their_ids_and_their_padding(tmp_path):
    xl.convert(REFERENCE / "txl-nvidia-bpe", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer(ENGLISH.read_text(encoding="utf-8").strip())["input_ids"]
    assert [*ids, tokenizer.eos_token_id] == expected_arrays("txl-nvidia-bpe")["test_ids"].tolist()
    assert len(tokenizer) == 304 and tokenizer.convert_ids_to_tokens(303) == "madeupword000000004"


@pytest.mark.parametrize(
    "case, options, read, text, tokens",
    [
        ("txl-chinese", {}, {"unit": "char", "eos_token": "<eos>"}, "磨坊 Lind。", [*"磨坊 Lind。"]),
        ("txl-finnish", {}, {"unit": "word", "bos_token": "<S>"}, "talo+ +ssa EU:+", ["talo+", "+ssa", "EU:+"]),
        ("txl-finnish", {"vocab": REFERENCE / "txl-finnish/subword.vocab"}, {"eos_token": "<S>"}, "+ä", ["+ä"]),
    ],
)
def test_characters_and_morphs_are_not_taken_for_english_words(case, options, read, text, tokens, tmp_path):
    report = xl.convert(REFERENCE / case, tmp_path, **options)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert report["read"].items() >= read.items()
    assert tokenizer.convert_ids_to_tokens(tokenizer(text)["input_ids"]) == tokens
    assert tokenizer.decode(tokenizer(text)["input_ids"]) == text
    assert all(tokenizer(symbol)["input_ids"] == [index] for symbol, index in tokenizer.get_vocab().items())


@torch.no_grad()
def test_the_body_of_an_xlnet_with_someone_elses_head(tmp_path, capsys):
    source, expected = REFERENCE / "xlnet-tf-ner", expected_arrays("xlnet-tf-ner")
    message = cli_error(capsys, "convert", source, tmp_path)
    assert "ner/dense/kernel" in message and "--body-only" in message
    report = run_cli(capsys, "convert", source, tmp_path, "--body-only")
    assert report["architecture"] == "XLNetModel" and any("2 tensors of the head" in n for n in report["notes"])
    for body in (
        AutoModel.from_pretrained(tmp_path),
        AutoModelForTokenClassification.from_pretrained(tmp_path).transformer,
    ):
        close(
            body(expected["input_ids"], token_type_ids=expected["seg_ids"]).last_hidden_state, expected["output"], 1e-5
        )


def test_body_only_does_not_hide_a_changed_body(tmp_path):
    tensors = [(n, t.read().numpy()) for n, t in read_bundle(REFERENCE / "xlnet-tf-ner/model.ckpt-100").items()]
    write_bundle(tmp_path / "fork/x", [*tensors, ("model/transformer/layer_0/adapter/kernel", np.ones(2))])
    with pytest.raises(ValueError, match="layer_0/adapter/kernel.*compute otherwise"):
        xl.convert(tmp_path / "fork", tmp_path / "new", body_only=True)
    with pytest.raises(ValueError, match="--body-only has no effect"):
        xl.convert(REFERENCE / "txl-pt", tmp_path / "new", body_only=True)


def test_megatron_is_refused_by_name(tmp_path):
    (tmp_path / "txl/300000").mkdir(parents=True)
    torch.save({"module": {}}, tmp_path / "txl/300000/mp_rank_00_model_states.pt")
    with pytest.raises(ValueError, match="Megatron.*Chinese-Transformer-XL"):
        xl.convert(tmp_path / "txl", tmp_path / "new")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"attn_type": 2}, "attn_type 2"),
        ({"ext_len": 3}, "ext_len 3"),
        ({"sample_softmax": 100}, "sampled softmax"),
        ({"activation": "gelu"}, "the setting activation"),
        ({"n_layer": 3}, "lacks tensor transformer.layers.2"),
        ({"tie_weight": True}, "should be tied"),
    ],
)
def test_nvidias_variants_that_compute_otherwise_are_named(changes, message, tmp_path, monkeypatch):
    module = ModuleType("utils.vocabulary")
    module.Vocab = type("Vocab", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, "utils", ModuleType("utils"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with torch.serialization.safe_globals([Namespace, module.Vocab]):
        saved = torch.load(REFERENCE / "txl-nvidia-untied/checkpoint_best.pt")
    saved["model_config"] |= changes
    torch.save(saved, tmp_path / "checkpoint_best.pt")
    with pytest.raises(ValueError, match=message):
        xl.convert(tmp_path / "checkpoint_best.pt", tmp_path / "new")


def test_a_whole_model_with_another_layer_is_refused_by_name(tmp_path):
    source = shutil.copytree(REFERENCE / "txl-finnish", tmp_path / "fork")
    (source / "model.pt").write_bytes((source / "model.pt").read_bytes().replace(b"\nReLU\n", b"\nGELU\n"))
    with pytest.raises(ValueError, match="activation.GELU"):
        xl.convert(source, tmp_path / "new")
