"""Every reference checkpoint converts, and computes what the authors' programs computed."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from helpers import REFERENCE, batch_first, case_json, cli_error, close, expected_arrays, run_cli, tiny, tokens
from safetensors.torch import load_file
from synthetic_bundle import write_bundle
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import transformers_xl as xl
from transformers_xl.conversion.tensor_bundle import read_bundle

TENSORFLOW = ["txl-tf-wt103", "txl-tf-lm1b", "txl-tf-enwik8", "txl-tf-base", "txl-tf-epsilon"]
LENGTHS = ("tgt_len", "mem_len", "clamp_len", "same_length")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @cache
    def convert(case):
        flags = {} if case.startswith(("txl-pt", "txl-hf4")) else case_json(case).get("flags", {})
        folder = tmp_path_factory.mktemp(case)
        xl.convert(REFERENCE / case, folder, **{k: v for k, v in flags.items() if k in (*LENGTHS, "end_n_top")})
        return folder

    return convert


def load(auto_class, folder, **options):
    model, info = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    assert type(model).__module__.startswith("transformers_xl") and not any(info.values())
    return model


def check_stream(model, expected, prefix, mems=None):
    for seg in ("seg0", "seg1", "seg2"):
        inputs = {"input_ids": expected[f"{seg}_input_ids"], "shift_labels": expected[f"{seg}_targets"], "mems": mems}
        output = model(**inputs, output_hidden_states=True)
        close(model(**inputs, output_logits=False).losses, expected[f"{prefix}{seg}_nll"])
        mems = output.mems
        actual = {
            "nll": output.losses,
            "last_hidden": output.hidden_states[-1],
            "log_probs": output.logits,
            "loss": output.loss,
        }
        for name in actual.keys() & {key.removeprefix(f"{prefix}{seg}_") for key in expected}:
            close(actual[name], expected[f"{prefix}{seg}_{name}"])
        if f"{prefix}{seg}_mems" in expected:
            close(batch_first(mems), expected[f"{prefix}{seg}_mems"][: len(mems)])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("case", TENSORFLOW)
@torch.no_grad()
def test_transformer_xl_from_tensorflow(case, attention, converted):
    model, expected = load(AutoModelForCausalLM, converted(case), attn_implementation=attention), expected_arrays(case)
    check_stream(model, expected, "")
    check_stream(model, expected, "empty_start_", [torch.zeros(0, 2, model.config.d_model)] * 3)


@torch.no_grad()
def test_transformer_xl_from_the_authors_pytorch(converted):
    expected = expected_arrays("txl-pt")
    check_stream(load(AutoModelForCausalLM, converted("txl-pt")), expected, "")
    flags = {name: case_json("txl-pt")["eval_flags"][name] for name in LENGTHS}
    check_stream(load(AutoModelForCausalLM, converted("txl-pt"), **flags), expected, "eval_")


@pytest.mark.parametrize("case", [*TENSORFLOW, "txl-pt"])
def test_corpora_are_read_and_scored_as_the_original_did(case, converted, capsys):
    folder, expected = converted(case), expected_arrays(case)
    for file in (REFERENCE / case).glob("test.txt*"):
        assert (
            xl.Corpus.from_file(file, AutoTokenizer.from_pretrained(folder))[:].tolist()
            == expected["test_ids"].tolist()
        )
        if "test_loss" in expected:
            report = run_cli(capsys, "evaluate", "--model", folder, "--file", file, "--batch-size", 2)
            assert report["loss"] == pytest.approx(expected["test_loss"].item(), abs=1e-4)
            assert report["tokens"] == expected["test_nll"].numel()


@pytest.mark.parametrize("case", ["txl-tf-enwik8", "txl-tf-epsilon"])
def test_character_models_read_and_write_plain_text(case, converted):
    tokenizer, text = AutoTokenizer.from_pretrained(converted(case)), (REFERENCE / case / "test.txt.raw").read_text()
    assert tokenizer(text)["input_ids"] == expected_arrays(case)["test_ids"].tolist()
    assert tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True) == text.replace("\n", "")


@pytest.mark.parametrize("case", ["txl-hf4", "txl-hf4-classifier"])
def test_transformers_4_folders(case, converted):
    cls = getattr(xl, AutoConfig.from_pretrained(converted(case)).architectures[0])
    close(load(cls, converted(case)).state_dict(), load(cls, REFERENCE / case).state_dict(), 0)
    assert not [file for file in converted(case).iterdir() if file.suffix in (".bin", ".pkl", ".pt")]


@pytest.mark.parametrize("options", [{"untie_r": False, "div_val": 1}, {"tie_word_embeddings": False, "cutoffs": []}])
def test_other_transformers_4_shapes(options, tmp_path):
    model = tiny(xl.TransfoXLLMHeadModel, **options)
    state = model.state_dict()
    if not model.config.untie_r:
        state |= {
            f"transformer.layers.{i}.dec_attn.r_{n}_bias": state[f"transformer.r_{n}_bias"]
            for i in range(3)
            for n in "wr"
        }
    (tmp_path / "old").mkdir()
    model.config.to_json_file(tmp_path / "old/config.json")
    torch.save(state, tmp_path / "old/pytorch_model.bin")
    report, ids = xl.convert(tmp_path / "old", tmp_path / "new"), tokens(2, 7)
    assert report["tokenizer"] is None and "No vocabulary" in report["notes"][0]
    for folder in ("old", "new"):
        close(load(AutoModelForCausalLM, tmp_path / folder)(ids).logits, model(ids).logits, 1e-6)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("run", ["a", "b", "c", "d", "dc", "e", "f", "g", "h"])
@torch.no_grad()
def test_xlnet_runs(run, attention, converted):
    settings, arrays = case_json("xlnet-tf-pretrain")["runs"][run], expected_arrays("xlnet-tf-pretrain")
    options = {
        name: settings[name] for name in ("attn_type", "bi_data", "mem_len", "reuse_len", "same_length", "clamp_len")
    }
    model, mems = (
        load(AutoModelForCausalLM, converted("xlnet-tf-pretrain"), attn_implementation=attention, **options),
        None,
    )
    prefixes = sorted(
        key.removesuffix("input_ids") for key in arrays if key.startswith(f"{run}_") and key.endswith("input_ids")
    )
    assert prefixes
    for prefix in prefixes:
        given = {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}
        if mems is None and settings["initial_mems"]:
            mems = [torch.zeros(settings["mem_len"], len(given["input_ids"]), 24)] * 3
        inputs = {
            name: given.get(name) for name in ("input_ids", "input_mask", "perm_mask", "target_mapping", "input_q")
        }
        inputs |= {"token_type_ids": given.get("seg_ids"), "mems": mems}
        close(model.transformer(**inputs).last_hidden_state, given["output"])
        counted = given["target_mask"].bool() if "targets" in given else None
        output = model(**inputs, labels=None if counted is None else given["targets"].masked_fill(~counted, -100))
        mems = output.mems
        for name, value in {"logits": output.logits, "loss": output.loss, "mems": batch_first(mems)}.items():
            if name in given:
                close(value, given[name])
        if counted is not None:
            close(output.losses, given["nll"] * counted)


def xlnet_inputs(expected):
    return {
        "input_ids": expected["input_ids"],
        "token_type_ids": expected["seg_ids"],
        "attention_mask": 1 - expected["input_mask"],
    }


@pytest.mark.parametrize("name", ["classifier", "classifier-attn", "regression", "race"])
def test_xlnet_classifiers(name, converted):
    auto = (
        transformers.AutoModelForMultipleChoice if name == "race" else transformers.AutoModelForSequenceClassification
    )
    model, expected = load(auto, converted(f"xlnet-tf-{name}")), expected_arrays(f"xlnet-tf-{name}")
    output = model(**xlnet_inputs(expected), labels=expected["labels"])
    close(output.logits, expected["logits"].view(output.logits.shape))
    close(output.loss, expected["loss"])
    flat = {key: value.flatten(0, -2) for key, value in xlnet_inputs(expected).items()}
    hidden = model.transformer(**flat).last_hidden_state
    close(hidden, expected["output"].view(hidden.shape))
    close(
        model.sequence_summary(hidden, attention_mask=flat["attention_mask"].bool()), expected["summary"].flatten(0, -2)
    )


def test_xlnet_squad(converted):
    model, expected = (
        load(transformers.AutoModelForQuestionAnswering, converted("xlnet-tf-squad")),
        expected_arrays("xlnet-tf-squad"),
    )
    inputs = xlnet_inputs(expected) | {name: expected[name] for name in ("p_mask", "cls_index")}
    positions = {name: expected[name] for name in ("start_positions", "end_positions")}
    output = model(**inputs, **positions, is_impossible=expected["is_impossible"])
    close(output.loss, expected["train_loss"])
    close(model(**inputs, **positions).loss, (expected["train_start_loss"] + expected["train_end_loss"]) / 2)
    for name in ("start_top_log_probs", "start_top_index", "end_top_log_probs", "end_top_index", "cls_logits"):
        close(output[name], expected[f"beam_{name}"])
    stored = read_bundle(REFERENCE / "xlnet-tf-squad/model.ckpt-8000")  # Softmax hides these.
    for name in ("start_logits/dense/bias", "end_logits/dense_1/bias", "end_logits/LayerNorm/beta"):
        close(model.get_parameter(name.replace("/", ".").replace("beta", "bias")).data, stored[name].read(), 0)


@pytest.mark.parametrize("name", ["pretrain", "classifier", "race", "squad"])
def test_plain_transformers_computes_the_same(name, converted):
    folder = converted(f"xlnet-tf-{name}")
    (architecture,) = AutoConfig.from_pretrained(folder).architectures
    stock, info = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    ids = tokens(2, 4, 9) if name == "race" else tokens(2, 9)
    field = "cls_logits" if name == "squad" else "logits"
    assert not any(info.values())
    close(stock(ids)[field], load(getattr(xl, architecture), folder)(ids)[field])
    text = "The mill stands, in 1901, on the river."
    assert (
        transformers.XLNetTokenizer.from_pretrained(folder)(text)["input_ids"]
        == AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    )


@pytest.mark.parametrize(
    "source",
    [
        "model",
        "model/model.ckpt-0",
        "model/model.ckpt-0.index",
        "model/model.ckpt-0.data-00000-of-00001",
        "model/checkpoint",
        "data/cache.pkl",
        "zip",
        "shards",
    ],
)
def test_every_way_to_name_a_source(source, converted, tmp_path):
    case = REFERENCE / "txl-tf-base"
    path = case / source
    if source == "zip":
        path = shutil.make_archive(tmp_path / "release", "zip", REFERENCE, "txl-tf-base")
    elif source == "shards":
        path = tmp_path / "sharded/model/x.ckpt"
        write_bundle(
            path, ((n, t.read().numpy()) for n, t in read_bundle(case / "model/model.ckpt-0").items()), shards=3
        )
        shutil.copytree(case / "data", tmp_path / "sharded/data")
    assert xl.convert(path, tmp_path / "new")["tokenizer"] == "TransfoXLTokenizer"
    close(load_file(tmp_path / "new/model.safetensors"), load_file(converted("txl-tf-base") / "model.safetensors"), 0)


def test_the_report_says_what_was_assumed(tmp_path, capsys):
    report = run_cli(capsys, "convert", "--same_length", REFERENCE / "txl-tf-wt103", tmp_path, "--mem-len", 11)
    assert report["assumed"].keys() == {"tgt_len", "clamp_len"} and AutoConfig.from_pretrained(tmp_path).same_length
    assert report["tensors_used"] + report["optimizer_tensors"] == len(case_json("txl-tf-wt103")["variables"])
    assert report["optimizer_tensors"] == 2 * report["tensors_used"] + 3


def test_a_fine_tuning_folder_needs_only_its_checkpoint(tmp_path, capsys):
    source = shutil.copytree(
        REFERENCE / "xlnet-tf-classifier", tmp_path / "run", ignore=shutil.ignore_patterns("*.json", "*.model")
    )
    options = ["--labels", "no,maybe,yes", "--vocab", REFERENCE / "spiece.model", "--uncased"]
    assert run_cli(capsys, "convert", source, tmp_path / "new", *options)["assumed"]["ff_activation"] == "gelu"
    assert AutoModel.from_pretrained(tmp_path / "new").config.id2label == {0: "no", 1: "maybe", 2: "yes"}
    assert AutoTokenizer.from_pretrained(tmp_path / "new").do_lower_case
    assert "3 different labels" in cli_error(capsys, "convert", source, tmp_path / "other", "--labels", "a", "b")
    assert "--start-n-top has no effect" in cli_error(capsys, "convert", source, tmp_path / "other", "--start-n-top", 2)


def test_the_released_settings_are_recognised():
    from transformers_xl.conversion.checkpoint import Checkpoint, Settings, StoredTensor
    from transformers_xl.conversion.transfo_xl_tensorflow import from_tensorflow
    from transformers_xl.conversion.writing import checked_weights

    shapes = {name: tuple(shape) for name, shape in case_json("txl-tf-enwik8")["variables"].items()}
    larger = {20: 1024, 60: 3072, 28: 3072, 4: 8, 5: 128, 79: 204}
    shapes = {
        n.replace("layer_0", f"layer_{i}", 1): tuple(larger[size] for size in s)
        for n, s in shapes.items()
        for i in range(24)
    }
    settings = Settings({"mem_len": 2000})
    stored = {
        name: StoredTensor(shape, lambda shape=shape: torch.empty(shape, device="meta"))
        for name, shape in shapes.items()
    }
    converted = from_tensorflow(Checkpoint(stored), settings)
    assert np.isclose(sum(tensor.numel() for tensor in checked_weights(converted).values()), 277e6, rtol=0.01)
    assert "enwik8" in settings.recognised and converted.config.mem_len == 2000
    assert settings.assumed == {"tgt_len": 128, "clamp_len": 1000, "same_length": True}
