"""Fine-tuning, evaluation and prediction on the benchmarks' real files."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
import torch
from helpers import REFERENCE, cli_error, close, hub_model, run_cli, saved_with_tokenizer, shared, tiny
from safetensors.torch import load_file
from task_files import data_of, names_in, targets
from transformers import AutoConfig, TrainingArguments

import transformers_xl as xl
from transformers_xl.tasks import finetuning
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.runner import TaskRunner, auto_class
from transformers_xl.tasks.trainer import TaskTrainer

ROWS = {
    "cola": (8551, 1043, 1063),
    "sst2": (67349, 872),
    "mrpc": (3668, 408),
    "rte": (2490, 277),
    "stsb": (5749, 1500),
    "wnli": (635, 71, 146),
    "qnli": (160, 5463),
    "mnli": (240, 240),
    "qqp": (160, 160),
    "squad": (4371, 10570),
    "squad_v2": (4719, 11873),
    "race": (918, 291, 304),
    "wnut17": (3394, 1009, 1287),
    "imdb": (150, 50),
}
FOLDERS = {"squad": "squad", "squad_v2": "squad", "race": "RACE", "wnut17": "wnut17", "imdb": "aclImdb"}
FILES = {"squad": "dev-v1.1.json", "race": "dev/middle/97.txt", "wnut17": "emerging.dev.conll", "imdb": "test"}
SMALL = ["--config-overrides", "d_model=16,d_inner=16,n_layer=1"]
pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def data_dir(task):
    return shared(FOLDERS.get(task, f"glue/{TASKS[task].folder}"))


def from_scratch(task, output):
    start = ["--preset", "xlnet-tiny", "--tokenizer", shared("xlnet-spiece")]
    return ["finetune", *start, "--task", task, "--data-dir", data_dir(task), "--output-dir", output]


@pytest.mark.parametrize("task", ROWS)
def test_every_file_loads_whole(task):
    data = data_of(task, data_dir(task))
    splits = [data.read(split)[""] for split, _ in zip(("train", "validation", "test"), ROWS[task], strict=False)]
    assert tuple(len(reading.examples) for reading in splits) == ROWS[task]
    names = names_in(task, splits[0])
    assert [len(targets(task, part, names)) for part in splits[:2]] == list(ROWS[task][:2])


@pytest.mark.parametrize("task", ROWS)
def test_every_task_trains_saves_reloads_and_predicts(task, tmp_path, capsys):
    limits = ["--max-eval-samples", 12, "--max-train-samples", 16, "--max-length", 96, "--num-train-epochs", 2]
    trained = run_cli(capsys, *from_scratch(task, tmp_path / "model"), *SMALL, *limits)
    evaluated = run_cli(
        capsys, "evaluate", "--model", tmp_path / "model", "--task", task, "--data-dir", data_dir(task), *limits[:2]
    )
    assert evaluated.pop("per_class", None) == trained.get("per_class")
    assert evaluated.pop("confusion_matrix", None) == trained.get("confusion_matrix")
    assert TASKS[task].metric in evaluated and evaluated == pytest.approx({name: trained[name] for name in evaluated})
    model, info = auto_class(TASKS[task]).from_pretrained(tmp_path / "model", output_loading_info=True)
    assert type(model).__module__.startswith("transformers_xl") and not any(info.values())

    file = data_dir(task) / FILES.get(task.removesuffix("_v2"), "dev_matched.tsv" if task == "mnli" else "dev.tsv")
    if file.suffix == ".json":
        article = json.loads(file.read_text())["data"][0]
        (file := tmp_path / "part.json").write_text(json.dumps({"data": [{"paragraphs": article["paragraphs"][:1]}]}))
    elif file.suffix in (".tsv", ".conll"):
        lines = file.read_bytes().splitlines(keepends=True)[:30]
        (file := tmp_path / file.name).write_bytes(b"".join(lines))
    rows = run_cli(capsys, "predict", "--model", tmp_path / "model", "--file", file)["predictions"]
    if TASKS[task].labels:
        assert {row["label"] for row in rows} <= set(TASKS[task].labels)
    assert rows and {"label", "tags", "answer"} & rows[0].keys()


def test_both_mnli_sets_and_submission_files(tmp_path, capsys):
    folder = shutil.copytree(data_dir("mnli"), tmp_path / "MNLI", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    for name in ("dev_mismatched", "test_matched", "test_mismatched"):
        shutil.copyfile(folder / "dev_matched.tsv", folder / f"{name}.tsv")
    report = run_cli(
        capsys, *from_scratch("mnli", tmp_path / "a"), *SMALL, "--data-dir", tmp_path, "--max-steps", 1, "--do-predict"
    )
    assert report["mismatched_accuracy"] == report["accuracy"]
    for name in ("MNLI-m.tsv", "MNLI-mm.tsv"):
        header, *rows = (line.split("\t") for line in (tmp_path / "a/predictions" / name).read_text().splitlines())
        assert (
            header == ["index", "prediction"]
            and len(rows) == 240
            and {row[1] for row in rows} <= set(TASKS["mnli"].labels)
        )
    run_cli(capsys, *from_scratch("wnli", tmp_path / "b"), *SMALL, "--max-steps", 1)
    run_cli(
        capsys,
        "predict",
        "--model",
        tmp_path / "b",
        "--task",
        "wnli",
        "--data-dir",
        data_dir("wnli"),
        "--output-dir",
        tmp_path,
    )
    assert (tmp_path / "WNLI.tsv").read_text().splitlines()[-1] in ("145\t0", "145\t1")


@pytest.mark.parametrize("task", ["mrpc", "mnli", "stsb", "imdb", "squad", "race", "wnut17"])
def test_the_hub_s_layout_gives_the_examples_of_the_original_one(task, monkeypatch):
    own, part = TASKS[task], data_of(task, data_dir(task)).read("validation", 20)[""]
    names = names_in(task, part)
    local = own.with_targets(part.examples, names)

    def on_hub(row):
        if task == "race":
            passage = {"article": row.text, "example_id": f"{row.subset}1.txt"}
            return passage | {"question": row.question, "options": row.options, "answer": row.labels[0]}
        if task == "squad":
            return row.inputs | {"answers": row.target}
        texts = zip((columns[0] for columns in own.texts), row.inputs.values(), strict=True)
        return dict(texts) | {"ner_tags" if task == "wnut17" else "label": row.target}

    rows = datasets.Dataset.from_list(list(map(on_hub, local)))
    if task == "wnut17":
        rows = rows.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names)))
    splits = {own.hub["path"]: {"dev": rows, "test": rows}}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *_, **__: splits[name])
    part = data_of(task).read("validation")[""]

    def content(examples):
        return sorted(str((row.inputs, row.target, row.subset)) for row in examples)

    assert content(own.with_targets(part.examples, names, part.report.classes)) == content(local)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["beam", "simple"])
def test_a_small_xlnet_overfits_100_real_questions(head, tmp_path):
    paragraphs = [
        p for article in json.loads(shared("squad/dev-v2.0.json").read_text())["data"] for p in article["paragraphs"]
    ]
    short = sorted(paragraphs, key=lambda paragraph: len(paragraph["context"]))[:60]
    (tmp_path / "part.json").write_text(json.dumps({"data": [{"paragraphs": short}]}))
    xl.finetune(
        task="squad",
        preset="xlnet-tiny",
        qa_head=head,
        train_file=tmp_path / "part.json",
        validation_split=0,
        max_train_samples=100,
        output_dir=tmp_path / "model",
        num_train_epochs=40,
        learning_rate=3e-3,
        per_device_train_batch_size=10,
        eval_strategy="no",
        save_strategy="no",
        config_overrides={"d_model": 64, "d_inner": 128, "dropout": 0.0},
    )
    report = xl.evaluate_task(tmp_path / "model", file=tmp_path / "part.json", max_eval_samples=100)
    assert report["examples"] == 100 and report["f1"] > 90


@pytest.mark.slow
def test_a_trained_classifier_gives_its_known_accuracy():
    model = hub_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert round(100 * xl.evaluate_task(model, "sst2", data_dir=data_dir("sst2"))["accuracy"], 2) == 91.06


@pytest.mark.slow
def test_a_trained_reader_answers_well():
    model = hub_model("distilbert/distilbert-base-cased-distilled-squad")
    assert xl.evaluate_task(model, "squad", data_dir=shared("squad"), max_eval_samples=40)["f1"] > 85


def test_other_models_and_transformer_xl_can_be_fine_tuned(tmp_path, capsys):
    common = [
        "--max-steps",
        1,
        "--max-eval-samples",
        4,
        "--max-train-samples",
        4,
        "--task",
        "stsb",
        "--data-dir",
        data_dir("stsb"),
    ]
    for name, start in (
        ("bert", ["--model", hub_model("sentence-transformers/all-MiniLM-L6-v2")]),
        ("transfo-xl", ["--preset", "transfo-xl-tiny"]),
    ):
        assert "pearson" in run_cli(
            capsys, "finetune", *start, *common, "--output-dir", tmp_path / name, "--save-strategy", "no"
        )
        assert AutoConfig.from_pretrained(tmp_path / name).model_type == name
    assert "lacks the weights" in cli_error(
        capsys, "evaluate", "--model", tmp_path / "bert", "--task", "squad", "--data-dir", shared("squad")
    )


def test_each_layer_learns_more_slowly_than_the_one_above(tmp_path):
    model = tiny(xl.XLNetForSequenceClassification)
    runner = TaskRunner(TASKS["sst2"], model, xl.XLNetTokenizer(REFERENCE / "spiece.model"))
    optimizer = TaskTrainer(
        runner, TrainingArguments(tmp_path, learning_rate=1.0, use_cpu=True), layer_decay=0.5
    ).create_optimizer()
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    stack = model.transformer
    parts = [model.logits_proj, model.sequence_summary, *reversed(stack.layer), stack.word_embedding]
    assert [{rates[p] for p in part.parameters()} for part in parts] == [{1}, {1}, {1}, {0.5}, {0.25}, {0.125}]


@pytest.mark.parametrize(
    "given, picks_best",
    [
        ({}, True),
        ({"eval_steps": 5}, True),
        ({"eval_strategy": "steps", "eval_steps": 5}, True),
        ({"eval_steps": 5, "save_steps": 5}, True),
        ({"eval_steps": 5, "save_steps": 7}, False),
        ({"save_steps": 5}, False),
        ({"save_strategy": "no"}, False),
        ({"eval_strategy": "no"}, False),
    ],
)
def test_the_best_checkpoint_is_picked_if_all_are_evaluated(given, picks_best):
    assert finetuning._checkpointing(TASKS["rte"], given, True).get("load_best_model_at_end", False) == picks_best


def test_the_best_checkpoint_is_kept_and_a_run_resumes_exactly(tmp_path, capsys):
    options = [
        *SMALL,
        "--max-train-samples",
        200,
        "--max-eval-samples",
        60,
        "--num-train-epochs",
        3,
        "--learning-rate",
        1e-2,
    ]
    options += ["--eval-steps", 4, "--save-total-limit", 9]
    report = run_cli(capsys, *from_scratch("sst2", tmp_path / "whole"), *options)
    history = json.loads((tmp_path / "whole/checkpoint-21/trainer_state.json").read_text())["log_history"]
    assert report["accuracy"] == max(entry.get("eval_accuracy", 0) for entry in history)
    shutil.copytree(tmp_path / "whole/checkpoint-8", tmp_path / "resumed/checkpoint-8")
    run_cli(capsys, *from_scratch("sst2", tmp_path / "resumed"), *options, "--resume-from-checkpoint")
    close(*(load_file(tmp_path / name / "checkpoint-21/model.safetensors") for name in ("whole", "resumed")), 0)
    assert not torch.equal(
        *(load_file(tmp_path / f"whole/checkpoint-{step}/model.safetensors")["logits_proj.weight"] for step in (8, 21))
    )


def test_the_order_of_unnamed_mnli_outputs_is_not_guessed():
    folder = saved_with_tokenizer(xl.XLNetForSequenceClassification, "model", num_labels=3)
    Path("mnli.tsv").write_text("sentence1\tsentence2\tgold_label\nthe mill\ta mill\tentailment\n")
    with pytest.raises(ValueError, match="--labels.*contradiction,entailment,neutral"):
        xl.evaluate_task(folder, "mnli", file="mnli.tsv")
    orders = (
        "entailment,neutral,contradiction",
        "neutral,contradiction,entailment",
        "contradiction,entailment,neutral",
    )
    assert sum(xl.evaluate_task(folder, "mnli", file="mnli.tsv", labels=[order])["accuracy"] for order in orders) == 1
