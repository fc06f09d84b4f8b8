"""`train`, `pretrain` and `evaluate --file`."""

import importlib
import json
import math
import shutil

import numpy as np
import pytest
import torch
from helpers import REFERENCE, ROOT, cli_error, close, expected_arrays, run_cli, saved_with_tokenizer, story
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import transformers_xl as xl
from transformers_xl.conversion.transfo_xl_tensorflow import RELEASED
from transformers_xl.loading.models import preset_config
from transformers_xl.options.presets import PRESETS

SMALL = {
    "train": ["--preset", "transfo-xl-tiny", "--tgt-len", 8, "--mem-len", 8],
    "pretrain": ["--preset", "xlnet-tiny", "--seq-len", 24, "--vocab-size", 70],
}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(story(150))
    return tmp_path / "text.txt"


def job(command, text, output, *options):
    sizes = ["--config-overrides", "d_model=32,d_inner=32,dropout=0.1", "--per-device-train-batch-size", 2]
    return [command, *SMALL[command], *sizes, "--train-file", text, "--output-dir", output, *options]


@pytest.mark.parametrize("command", SMALL)
@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (b"\n \n", "is empty"),
        (b"a\n", "too short"),
        ("café\n".encode("latin-1") * 99, "not UTF-8"),
        (story(99).encode("utf-16-le"), "full of NULs"),
        (None, "No such file"),
    ],
    ids=range(6),
)
def test_a_bad_corpus_is_named(command, content, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    error = cli_error(capsys, *job(command, tmp_path / "bad.txt", tmp_path / "out"))
    assert message in error and "bad.txt" in error


@pytest.mark.parametrize("command", SMALL)
def test_training_lowers_the_held_out_loss_and_can_go_on(command, text, tmp_path, capsys):
    (tmp_path / "valid.txt").write_text(story(150, seed=1))
    held_out = ["--validation-file", tmp_path / "valid.txt"]
    first = run_cli(capsys, *job(command, text, tmp_path / "a", *held_out, "--max-steps", 2, "--logging-steps", 1))
    options = ["--train-file", text, *held_out, "--max_steps", 300, "--learning_rate", 5e-3, *SMALL[command][2:4]]
    second = run_cli(capsys, command, "--model", tmp_path / "a", "--output-dir", tmp_path / "b", *options)
    assert second["loss"] < first["loss"] - 1
    logged = json.loads((tmp_path / "a/checkpoint-2/trainer_state.json").read_text())["log_history"][0]
    assert {"perplexity", "bits_per_token", "tokens_per_second"} <= logged.keys()
    assert not getattr(AutoConfig.from_pretrained(tmp_path / "b"), "bi_data", False)
    assert "earlier run" in cli_error(capsys, *job(command, text, tmp_path / "a"))


@pytest.mark.parametrize("step", [3, 21])
@pytest.mark.parametrize("command", SMALL)
def test_a_resumed_run_ends_with_the_same_weights(command, step, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(story(40))
    options = ["--max-steps", 30, "--save-steps", 3, "--save-total-limit", 20, "--gradient-accumulation-steps", 2]
    (tmp_path / "valid.txt").write_text(story(40, seed=1))
    options += ["--validation-file", tmp_path / "valid.txt", "--eval-steps", 7, "--per-device-eval-batch-size", 2]
    run_cli(capsys, *job(command, tmp_path / "text.txt", tmp_path / "whole", *options))
    for kept in (step, step + 3, step + 6):
        shutil.copytree(tmp_path / f"whole/checkpoint-{kept}", tmp_path / f"killed/checkpoint-{kept}")
    (tmp_path / f"killed/checkpoint-{step + 3}/optimizer.pt").write_bytes(b"PK")
    (tmp_path / f"killed/checkpoint-{step + 6}/trainer_state.json").unlink()
    resumed = job(command, tmp_path / "text.txt", tmp_path / "killed", *options, "--resume-from-checkpoint")
    run_cli(capsys, *resumed)
    close(load_file(tmp_path / "killed/model.safetensors"), load_file(tmp_path / "whole/model.safetensors"), 0)


def test_memory_is_carried_reset_and_kept_apart_from_evaluation(tmp_path):
    folder = saved_with_tokenizer(xl.TransfoXLLMHeadModel, tmp_path, zero_init_mems=False, mem_len=99)
    (tmp_path / "text.txt").write_text(story(8))
    model, corpus = (
        AutoModelForCausalLM.from_pretrained(folder),
        xl.Corpus.from_file(tmp_path / "text.txt", AutoTokenizer.from_pretrained(folder)),
    )
    lengths = []
    model.register_forward_pre_hook(
        lambda m, _, kwargs: lengths.append(len(kwargs["mems"][0]) if kwargs["mems"] else 0) if m.training else None,
        with_kwargs=True,
    )
    arguments = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    xl.MemoryTrainer(
        model, arguments, train_dataset=corpus, eval_dataset=corpus, objective=xl.NextTokenObjective(8)
    ).train()
    assert lengths == [first for first in range(0, len(corpus) // 2 - 1, 8) for _ in range(2)] * 2


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_no_token_is_lost_or_counted_twice(cls, tmp_path):
    folder = saved_with_tokenizer(cls, tmp_path, same_length=False, zero_init_mems=False)
    (tmp_path / "text.txt").write_text(story(5))
    whole, *others = (
        xl.evaluate_file(folder, tmp_path / "text.txt", tgt_len=length, mem_len=500) for length in (500, 1, 7)
    )
    assert whole["tokens"] == whole["tokens_in_file"] - 1
    assert all(
        other["tokens"] == whole["tokens"] and other["loss"] == pytest.approx(whole["loss"], abs=1e-5)
        for other in others
    )
    assert xl.evaluate_file(folder, tmp_path / "text.txt", batch_size=3)["tokens"] == 3 * (
        whole["tokens_in_file"] // 3 - 1
    )


def test_dynamic_evaluation_learns_only_from_the_past(text, tmp_path, capsys):
    command = ["evaluate", "--model", saved_with_tokenizer(xl.TransfoXLLMHeadModel, tmp_path / "model"), "--file", text]
    dynamic = ["--dynamic", "--dynamic-learning-rate", 1e-2]
    assert (
        run_cli(capsys, *command, *dynamic, "--tgt-len", 32)["loss"]
        < run_cli(capsys, *command, "--tgt-len", 32)["loss"] - 0.5
    )
    one_segment = run_cli(capsys, *command, "--tgt-len", 5000)["loss"]
    assert run_cli(capsys, *command, *dynamic, "--tgt-len", 5000)["loss"] == pytest.approx(one_segment, abs=1e-5)


@pytest.mark.parametrize(
    "name, vocabulary, millions",
    [
        ("enwik8", 204, 277),
        ("enwik8-base", 204, 41),
        ("text8", 27, 277),
        ("wt103-base", 267_735, 151),
        ("ptb", 10_000, 26),
    ],
)
def test_presets_have_the_papers_sizes(name, vocabulary, millions):
    tokenizer = xl.TransfoXLTokenizer([str(index) for index in range(vocabulary)])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(preset_config(PRESETS[f"transfo-xl-{name}"], tokenizer))
    assert round(model.num_parameters() / 1e6) == millions


def test_token_ids_train_without_a_tokenizer(tmp_path, capsys):
    np.save(tmp_path / "ids.npy", np.arange(2000, dtype=np.uint16) % 7)
    np.save(tmp_path / "more.npy", np.arange(200) % 9)
    ids, more = tmp_path / "ids.npy", tmp_path / "more.npy"
    run_cli(capsys, *job("train", ids, tmp_path / "a", "--max-steps", 1, "--validation-file", more))
    assert AutoConfig.from_pretrained(tmp_path / "a").vocab_size == 9
    assert not list((tmp_path / "a").glob("tokenizer*"))
    options = ["--train-file", ids, "--max-steps", 40, "--learning-rate", 1e-2, "--output-dir", tmp_path / "b"]
    run_cli(capsys, "train", "--model", tmp_path / "a", *options)
    assert xl.evaluate_file(tmp_path / "b", ids, batch_size=10)["loss"] < math.log(7) / 4
    run_cli(capsys, *job("train", ids, tmp_path / "c", "--max-steps", 1, "--vocab-size", 20))
    assert AutoConfig.from_pretrained(tmp_path / "c").vocab_size == 20

    np.save(tmp_path / "keys.npy", np.arange(200) * 10**9)
    (tmp_path / "text.txt").write_text(story(9))
    for file, options, message in (
        (ids, ["--vocab-size", 6], "holds the id 6"),
        (ids, ["--tokenizer", "word"], "token ids cannot use"),
        (ids, ["--validation-file", tmp_path / "text.txt"], "needs a tokenizer"),
        (ids, ["--reset-documents"], "is one document"),
        (tmp_path / "keys.npy", [], "Number the tokens from 0"),
    ):
        assert message in cli_error(capsys, *job("train", file, tmp_path / "d", *options))
    with pytest.raises(ValueError, match="keys.npy holds the id"):
        xl.evaluate_file(tmp_path / "a", tmp_path / "keys.npy")


def test_evaluation_takes_the_test_settings_of_a_papers_preset(text, tmp_path):
    small = {"n_layer": 1, "d_model": 8, "n_head": 1, "d_head": 4, "d_inner": 8}
    options = {"train_file": text, "config_overrides": small, "max_steps": 1, "per_device_train_batch_size": 1}
    names = ("tgt_len", "mem_len", "clamp_len", "same_length")
    xl.train(preset="wt103-base", output_dir=tmp_path / "paper", **options)
    assert [xl.evaluate_file(tmp_path / "paper", text)[name] for name in names] == [64, 640, 400, True]
    assert xl.evaluate_file(tmp_path / "paper", text, mem_len=5)["mem_len"] == 5
    assert AutoConfig.from_pretrained(tmp_path / "paper").mem_len == 150
    xl.train(preset="wt103-base", output_dir=tmp_path / "own", tgt_len=50, mem_len=20, **options)
    assert [xl.evaluate_file(tmp_path / "own", text)[name] for name in names] == [50, 20, -1, False]


def test_a_model_trained_with_resets_scores_each_document_alone(tmp_path, capsys):
    draw = np.random.default_rng(0)
    documents = [np.append(draw.integers(1, 9, length), 0) for length in draw.integers(1, 12, 30)]
    ids = np.concatenate(documents)
    np.save(tmp_path / "ids.npy", ids)
    np.save(tmp_path / "valid.npy", ids[5:])
    options = ["--reset-documents", "--max-steps", 6, "--save-steps", 3, "--validation-file", tmp_path / "valid.npy"]
    options += ["--config-overrides", "d_model=16,d_inner=16,init_std=0.3,eos_token_id=0", "--mem-len", 12]
    trained = run_cli(capsys, *job("train", tmp_path / "ids.npy", tmp_path / "whole", *options))
    assert trained["loss"] == pytest.approx(
        xl.evaluate_file(tmp_path / "whole", tmp_path / "valid.npy", batch_size=10)["loss"]
    )

    model, total, first = AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), 0.0, 0
    for document in documents:
        window = torch.from_numpy(ids[None, first : first + len(document) + 1])
        total += model(window[:, :-1], shift_labels=window[:, 1:]).losses.sum().item()
        first += len(document)
    alone = pytest.approx(total / (len(ids) - 1), abs=1e-5)
    assert xl.evaluate_file(tmp_path / "whole", tmp_path / "ids.npy")["loss"] == alone
    assert xl.evaluate_file(tmp_path / "whole", tmp_path / "ids.npy", reset_documents=False)["loss"] != alone

    shutil.copytree(tmp_path / "whole/checkpoint-3", tmp_path / "killed/checkpoint-3")
    assert not load_file(tmp_path / "killed/checkpoint-3/memory_0.safetensors")["0.attention_mask"].all()
    xl.train(output_dir=tmp_path / "killed", resume_from_checkpoint="last")
    close(load_file(tmp_path / "killed/model.safetensors"), load_file(tmp_path / "whole/model.safetensors"), 0)


def test_evaluation_reads_a_data_set_and_runs_in_int8(text, tmp_path):
    folder = saved_with_tokenizer(xl.TransfoXLLMHeadModel, tmp_path / "model")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/validation.jsonl").write_text(json.dumps({"text": text.read_text()}))
    loss = xl.evaluate_file(folder, text)["loss"]
    assert xl.evaluate_file(folder, dataset_name=str(tmp_path / "set"))["loss"] == loss
    assert 0 < abs(xl.evaluate_file(folder, text, int8=True)["loss"] - loss) < 0.02 * loss
    with pytest.raises(ValueError, match="--int8"):
        xl.evaluate_file(folder, text, int8=True, dynamic=True)


@pytest.mark.parametrize("corpus, case", [("enwik8",) * 2, ("text8", "epsilon"), ("wt103",) * 2, ("lm1b",) * 2])
def test_a_published_score_is_checked_with_the_released_models_settings(corpus, case, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    replica = REFERENCE / f"txl-tf-{case}"
    importlib.import_module("published").main([corpus, str(replica), str(replica / "test.txt"), "--batch-size=2"])
    _, _, ours, _, tokens, *settings = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert float(ours) > 1 and int(tokens) == expected_arrays(replica.name)["test_nll"].numel()
    assert settings in [list(map(str, lengths)) for _, lengths in RELEASED.values()]
