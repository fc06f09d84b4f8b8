"""The released folders, as the Hub stores them, go through all that users do with a model."""

import json

import pytest
import sentencepiece
import torch
import transformers
from helpers import close, expected_arrays, python, run_cli, shared, story
from loopback_hub import loopback_hub
from replicas import FOREIGN_WORDS, REPLICAS, XLNET_SIZES
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import transformers_xl as xl

WT103, XLNET, CHINESE = REPLICAS
STEPS = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "use_cpu": True, "learning_rate": 1e-2}
TEXT = "the miller sold flour 大"
PUSH = """
import sys, torch, transformers as hf, transformers_xl

logits = {}
for name in sys.argv[2:]:
    copy = "user/" + name.split("/")[1]
    for auto in (hf.AutoModelForCausalLM, hf.AutoTokenizer):
        auto.from_pretrained(name).push_to_hub(copy)
    inputs = hf.AutoTokenizer.from_pretrained(copy)(sys.argv[1], return_tensors="pt")
    logits[name] = hf.AutoModelForCausalLM.from_pretrained(copy)(**inputs).logits.detach()
torch.save(logits, "logits.pt")
"""


def logits(folder, auto=AutoModelForCausalLM):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert type(model).__module__.startswith("transformers_xl") and not any(report.values()), report
    return model(**AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")).logits.detach()


@pytest.fixture(params=REPLICAS)
def replica(request, replicas):
    if request.param == CHINESE:
        shared("hub-configs/chinese-xlnet-base")
    return replicas / request.param


def test_the_configs_differ_from_the_hubs_in_size_alone(replica):
    own, real = (json.loads((f / "config.json").read_text()) for f in (replica, shared("hub-configs") / replica.name))
    sizes = {*XLNET_SIZES, "d_embed", "cutoffs", "vocab_size", "tgt_len", "mem_len", "clamp_len"}
    assert own.keys() == real.keys() and {name for name in own if own[name] != real[name]} <= sizes


def test_transformer_xl_computes_what_transformers_4_did(replicas):
    stored = torch.load(replicas / WT103 / "pytorch_model.bin")
    projection = stored["transformer.word_emb.emb_projs.1"]
    assert not projection.is_contiguous() and projection.data_ptr() == stored["crit.out_projs.1"].data_ptr()
    model, expected = AutoModelForCausalLM.from_pretrained(replicas / WT103), expected_arrays("txl-hf4")
    close(model(expected["seg0_input_ids"]).logits, expected["seg0_log_probs"])


@pytest.mark.parametrize("options", [None, {}, {"lower_case": True}], ids=["as it is", "converted", "with an option"])
def test_the_words_of_wikitext_103_match(options, replicas, tmp_path):
    if options is not None:
        xl.convert(replicas / WT103, tmp_path, **options)
    tokenizer = AutoTokenizer.from_pretrained(replicas / WT103 if options is None else tmp_path)
    words = [word for word in FOREIGN_WORDS if word == word.lower() or not options]
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode_lines([" ".join(words)])[0]) == [*words, "<eos>"]


@pytest.mark.parametrize("name, text", [(XLNET, "New York is a city."), (CHINESE, "香港是一个城市。")])
def test_xlnet_computes_what_stock_does(name, text, replicas):
    shared("hub-configs")
    inputs = AutoTokenizer.from_pretrained(replicas / name)(text, return_tensors="pt")
    pieces = sentencepiece.SentencePieceProcessor(str(replicas / name / "spiece.model"))
    assert inputs["input_ids"].tolist() == [[*pieces.encode(text), 4, 3]]
    stock = transformers.XLNetLMHeadModel.from_pretrained(replicas / name)
    close(AutoModelForCausalLM.from_pretrained(replicas / name)(**inputs).logits, stock(**inputs).logits)


def test_generate_and_save(replica, tmp_path):
    generator = pipeline("text-generation", str(replica))
    assert generator("the miller", min_new_tokens=3, max_new_tokens=3)[0]["generated_text"].startswith("the miller")
    generator.save_pretrained(tmp_path)
    close(logits(tmp_path), logits(replica), 1e-5)


def test_train_then_fine_tune(replica, tmp_path):
    (tmp_path / "text.txt").write_text(story(60))
    (tmp_path / "rows.csv").write_text("text,label\ncoal,dark\nflour,light\n")
    job, lengths = (xl.train, {}) if "wt103" in replica.name else (xl.pretrain, {"seq_len": 16})
    job(model=replica, train_file=tmp_path / "text.txt", output_dir=tmp_path / "trained", **lengths, **STEPS)
    before, after = (AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (replica, tmp_path / "trained"))
    assert 0.005 < max((after[name] - before[name]).abs().max() for name in before) < 0.025  # Two steps of Adam.
    for index, start in enumerate((replica, tmp_path / "trained")):
        folder = tmp_path / str(index)
        xl.finetune(model=start, task="classification", train_file=tmp_path / "rows.csv", output_dir=folder, **STEPS)
        assert logits(folder, AutoModelForSequenceClassification).shape == (1, 2)


@pytest.mark.parametrize("start", [("--preset", "transfo-xl-tiny"), ("--model", XLNET)])
def test_sst2_on_the_real_data(start, replicas, tmp_path, capsys, monkeypatch):
    """The replica of WikiText-103's model knows too few words for real text."""
    monkeypatch.chdir(replicas)
    task = ["--task", "sst2", "--data-dir", shared("glue/SST-2")]
    short = ["--max-steps", 2, "--max-train-samples", 64]
    trained = run_cli(capsys, "finetune", *start, *task, *short, "--output-dir", tmp_path)
    again = run_cli(capsys, "evaluate", "--model", tmp_path, *task)
    assert again["examples"] == 872 and again["accuracy"] == trained["accuracy"]


def test_download_push_and_download_again(replicas, tmp_path):
    shared("hub-configs")
    with loopback_hub() as hub:
        hub.repositories |= {name: {f.name: f.read_bytes() for f in (replicas / name).iterdir()} for name in REPLICAS}
        client = {"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": "dummy", "HF_HOME": tmp_path, "NO_PROXY": "127.0.0.1"}
        # transformers would ask a service outside the Hub to convert the pickles.
        python(
            "-c", PUSH, TEXT, *REPLICAS, cwd=tmp_path, HF_HUB_DISABLE_XET=1, DISABLE_SAFETENSORS_CONVERSION=1, **client
        )
    pushed = [file for name, files in hub.repositories.items() if name.startswith("user/") for file in files]
    assert pushed.count("model.safetensors") == 3 and not [file for file in pushed if file.endswith((".bin", ".pkl"))]
    close(torch.load(tmp_path / "logits.pt"), {name: logits(replicas / name) for name in REPLICAS}, 1e-5)
