"""Nothing that is saved or pushed depends on a word that `vocab_size` cut."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, story
from safetensors.torch import load
from short_runs import contents, resume, run
from transformers import AutoTokenizer

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
STORED = ROOT / "tests/stored/format-3"
HASHES = json.loads((STORED / "cut-tokenizer/tokenizer_config.json").read_bytes())["cut_symbols"].encode()
ABOUT_THE_LAUNCH = {"run", "train_seconds", "tokens_per_second"}


def comparable(name, data):
    if name.endswith(".safetensors"):  # Its metadata is in no fixed order.
        return {key: tensor.tolist() for key, tensor in load(data).items()}
    if name.endswith(".json"):
        return json.loads(data, object_hook=lambda own: {key: own[key] for key in own.keys() - ABOUT_THE_LAUNCH})
    return data


@pytest.mark.parametrize("job, unit, size", [("train", "word", 20), ("train", "char", 25), ("pretrain", "word", 20)])
def test_other_cut_words_give_the_same_files(job, unit, size):
    saved = []
    for secrets in ("αβγ δ\nεζ\n", "бгд ж\nзи\n"):
        shutil.rmtree("out", ignore_errors=True)
        Path("text.txt").write_text(story(150) + secrets, encoding="utf-8")
        run(job, tokenizer=unit, vocab_size=size, max_steps=2, **{"by_row": True} if job == "pretrain" else {})
        saved.append({name: comparable(name, data) for name, data in contents().items() if ".written" not in name})
    assert [name for name in saved[0] if saved[0][name] != saved[1][name]] == []


def test_cut_words_with_a_full_stop_do_not_make_a_corpus_running_text():
    lines = [f"the miller sold {number}.5 No.{number} coal ." for number in range(50)]
    tokenizer = xl.TransfoXLTokenizer.from_text(lines, vocab_size=8)
    assert not tokenizer.is_running_text(lines) and tokenizer.is_running_text(["the miller, who sold coal."])


def test_an_earlier_tokenizer_drops_its_hashes(hub):
    shutil.copytree(STORED / "train/checkpoint-2", "old")
    xl.push("old")
    AutoTokenizer.from_pretrained("old").push_to_hub("alone")
    xl.TransfoXLTokenizer.from_pretrained("old").save_pretrained("old")
    for files in (contents("old"), hub.repositories["user/old"], hub.repositories["user/alone"]):
        assert json.loads(files["tokenizer_config.json"])["cut_share"] == 0.5
        assert not any(HASHES in data for data in files.values())


def test_an_earlier_run_drops_its_hashes(hub, monkeypatch):
    shutil.copy(STORED.with_name("text.txt"), "text.txt")
    shutil.copytree(STORED / "train", "runs/train")
    monkeypatch.chdir("runs")
    unknown = resume("train", "train", push_to_hub=True, hub_strategy="every_save")["unknown"]
    holders = [name for name, data in contents("train").items() if HASHES in data]
    assert holders == ["checkpoint-2/tokenizer_config.json"]
    assert hub.commits and not any(HASHES in data for _, files in hub.commits for data in files.values())
    assert AutoTokenizer.from_pretrained("train/checkpoint-4").cut_share == pytest.approx(unknown, abs=1e-3)
