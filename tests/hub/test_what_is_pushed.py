"""Every route uploads the model's own files and nothing else, and nothing of the user's is deleted or exposed."""

import json
import os
import shutil
import stat
from pathlib import Path

import peft
import pytest
import torch
from helpers import REFERENCE, cli_error, close, run_cli, saved_with_tokenizer, tiny
from short_runs import contents, resume, run
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
SECRET, TOKEN = b"the user's own words", "hf_secretsecret"
USERS_FILES = (
    *("train.csv", "kaggle.json", "README.md", "results.json", "loss.png", "vocab.txt", "train.py", "notes/a.txt"),
    *("sweep_config.json", "embeddings.safetensors", "predictions.csv", ".env", ".staging/a", ".swap/a"),
)
MODEL = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "README.md"}
TRANSFO_XL = MODEL | {"modeling_transfo_xl.py", "tokenization_transfo_xl.py"}
GENERATION, NOTES = {"generation_config.json"}, {"results.json", "loss.png"}


def memory_trainer(folder, **options):
    source = saved_with_tokenizer(xl.TransfoXLLMHeadModel, "start", tgt_len=8)
    tokenizer = AutoTokenizer.from_pretrained(source)
    arguments = TrainingArguments(folder, use_cpu=True, max_steps=4, save_steps=2, hub_token=TOKEN, **options)
    corpus = xl.Corpus.from_file("text.txt", tokenizer)
    model = AutoModelForCausalLM.from_pretrained(source)
    trainer = xl.MemoryTrainer(model, arguments, train_dataset=corpus, processing_class=tokenizer)
    trainer.train()
    return trainer


def job(name, **options):
    return lambda folder, _: run(name, folder, push_to_hub=True, hub_token=TOKEN, **options)


def convert(folder, capsys):
    source = REFERENCE / "txl-tf-wt103"
    return run_cli(capsys, "convert", source, folder, "--overwrite", "--push-to-hub", "--hub-token", TOKEN)


def push_after(folder, capsys):
    run("finetune", folder, test_file=Path("valid.csv").resolve())
    return run_cli(capsys, "push", folder, "--token", TOKEN)


def push_saved(folder, _):
    return xl.push(saved_with_tokenizer(xl.XLNetModel, folder))


ROUTES = {
    "train": (job("train"), TRANSFO_XL | GENERATION | NOTES),
    "train, at every save": (job("train", hub_strategy="every_save"), TRANSFO_XL | GENERATION | NOTES),
    "pretrain": (job("pretrain"), MODEL | GENERATION | NOTES),
    "finetune": (job("finetune", test_file="valid.csv"), TRANSFO_XL | NOTES),
    "convert": (convert, TRANSFO_XL | GENERATION),
    "push of a run": (push_after, TRANSFO_XL | NOTES),
    "push of a saved model": (push_saved, MODEL),
    "MemoryTrainer.push_to_hub": (lambda folder, _: memory_trainer(folder).push_to_hub(), TRANSFO_XL | GENERATION),
    "MemoryTrainer.save_model": (
        lambda folder, _: memory_trainer(folder, push_to_hub=True).save_model(),
        TRANSFO_XL | GENERATION,
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_only_the_model_is_uploaded(route, hub, tmp_path, capsys):
    folder, (push, expected) = tmp_path / "out", ROUTES[route]
    for name in USERS_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(SECRET)
    result = push(folder, capsys)

    assert set(hub.repositories["user/out"]) == expected and hub.private == {"user/out"}
    assert not isinstance(result, dict) or result["visibility"] == "private"
    assert len(hub.commits) == {"train, at every save": 4, "MemoryTrainer.save_model": 3}.get(route, 1)
    for _, files in hub.commits:
        assert set(files) >= expected - NOTES and b"model_id = 'user/out'" in files["README.md"]
        for name, content in files.items():
            assert not [word for word in (SECRET, TOKEN.encode(), bytes(tmp_path)) if word in content], name
    after = contents(folder)
    assert all(after[name] == SECRET for name in USERS_FILES)
    assert not [name for name, content in after.items() if TOKEN.encode() in content]


def test_a_repository_is_public_only_on_request(hub, capsys):
    assert run("train", push_to_hub=True, public=True)["visibility"] == "public"
    assert resume("train", push_to_hub=True, hub_model_id="second")["visibility"] == "private"
    assert run_cli(capsys, "push", "out", "third", "--public")["visibility"] == "public"
    assert run_cli(capsys, "push", "out", "third")["visibility"] == "public"
    assert run_cli(capsys, "push", "out", "second", "--public")["visibility"] == "private"
    assert hub.private == {"user/second"}
    assert "both public and private" in cli_error(capsys, "push", "out", "--public", "--private")
    for options, message in (({"public": True}, "--push-to-hub"), ({"hub_strategy": "checkpoint"}, "--hub-strategy")):
        with pytest.raises(ValueError, match=message):
            run("train", "other", **options)


@pytest.mark.parametrize("name, split", [("train", "text.txt"), ("finetune", "rows.csv")])
def test_no_local_folder_is_named(name, split, hub, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    for part, file in (("train", split), ("validation", Path(split).with_stem("valid"))):
        shutil.copy(file, data / f"{part}{Path(split).suffix}")
    base = tmp_path / "base"
    tiny(xl.XLNetModel, vocab_size=len(xl.XLNetTokenizer(REFERENCE / "spiece.model"))).save_pretrained(base)
    shutil.copy(REFERENCE / "spiece.model", base)
    start = {"preset": None, "model": base, "config_overrides": None} if name == "finetune" else {}
    run(name, tmp_path / "out", train_file=None, dataset_name=str(data), push_to_hub=True, **start)
    assert not [name for name, content in hub.repositories["user/out"].items() if bytes(tmp_path) in content]


def test_a_push_replaces_the_weights_that_would_be_loaded(hub, tmp_path):
    def pushed(model, name, **options):
        model.save_pretrained(tmp_path / name, **options)
        xl.push(tmp_path / name, "model")
        return set(hub.repositories["user/model"]) - set(others)

    others = {"README.md": b"A card that was written on the Hub.", "onnx/model.onnx": b"", "notes.safetensors": b""}
    hub.repositories["user/model"] = others | {"pytorch_model.bin": b""}
    model = tiny(xl.XLNetModel)
    assert pushed(model, "whole") == {"config.json", "model.safetensors"}
    torch.nn.init.normal_(model.mask_emb)
    assert "model.safetensors" not in pushed(model, "shards", max_shard_size="40KB")
    close(xl.XLNetModel.from_pretrained("user/model").mask_emb, model.mask_emb, 0)
    adapted = peft.get_peft_model(xl.XLNetModel.from_pretrained(tmp_path / "whole"), peft.LoraConfig())
    assert pushed(adapted, "adapter") == {"adapter_config.json", "adapter_model.safetensors"}
    assert "base_model_name_or_path" not in json.loads(hub.repositories["user/model"]["adapter_config.json"])
    assert pushed(model, "whole") == {"config.json", "model.safetensors"}
    adapted = peft.get_peft_model(xl.XLNetModel.from_pretrained("user/model"), peft.LoraConfig())
    assert pushed(adapted, "its own adapter") > {"config.json", "model.safetensors"}
    assert others.items() <= hub.repositories["user/model"].items()


def test_a_card_that_the_user_edited_is_pushed(hub):
    run("train")
    Path("out/README.md").write_text(Path("out/README.md").read_text() + "\nIt knows millers.\n")
    xl.push("out")
    assert hub.repositories["user/out"]["README.md"].endswith(b"It knows millers.\n")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_private_files_stay_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    xl.Corpus.from_file("text.txt", xl.TransfoXLTokenizer.from_text(["the miller"]))
    cache = tmp_path / "cache/transformers_xl"
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())} == {0o700, 0o600}
    run("finetune")
    Path("valid.csv").chmod(0o640)
    xl.predict("out", "valid.csv", output_file="valid.csv", overwrite=True)
    assert stat.S_IMODE(Path("valid.csv").stat().st_mode) == 0o640


def test_a_sentence_transformer_is_pushed_whole(hub):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    body = Transformer(saved_with_tokenizer(xl.XLNetModel, "body"), max_seq_length=8)
    local = SentenceTransformer(modules=[body, Pooling(24, "max"), Dense(24, 24), Normalize()])
    local.save("embedder")
    Path("embedder/2_Dense/notes.txt").write_bytes(SECRET)
    xl.push("embedder")
    files, texts = hub.repositories["user/embedder"], ["the miller sold the old wheel near the bridge", "coal"]
    assert set(files) == set(contents("embedder")) - {"README.md", "2_Dense/notes.txt"}
    for name, content in files.items():
        Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
        Path("copy", name).write_bytes(content)
    close(SentenceTransformer("copy").encode(texts), local.encode(texts), 1e-6)
    xl.push("body", "embedder")
    assert "modules.json" not in files
    shutil.rmtree("embedder/2_Dense")
    with pytest.raises(FileNotFoundError, match="2_Dense"):
        xl.push("embedder")
