"""`SquadFormat` under the plain Trainer, and the files that SQuAD's scorer reads."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from helpers import ROOT, saved_with_tokenizer, story
from transformers import AutoTokenizer, Trainer, TrainingArguments, pipeline

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def questions(count, answerable=False):
    rows = []
    for number in range(count):
        context = story(2 + number % 5, number).replace("\n", " ") + "café"
        word = "café" if answerable else "coal"
        answers = {"text": [word] * (word in context), "answer_start": [context.find(word)] * (word in context)}
        rows.append({"id": f"q{number}", "question": f"what {number}", "context": context, "answers": answers})
    return rows


def read_json(name):
    return json.loads(Path(name).read_text(encoding="ascii"))


@pytest.mark.parametrize("head", ["simple", "beam"])
@pytest.mark.parametrize("task", ["squad", "squad_v2"])
def test_the_example_gives_the_answers_and_scores_of_the_jobs(task, head, monkeypatch):
    rows, base = questions(12, task == "squad"), saved_with_tokenizer(xl.XLNetLMHeadModel, "base", n_layer=1)
    Path("data").mkdir()
    for split in ("train", "validation"):
        Path(f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = f"squad.py --model {base} --dataset data --task {task} --head {head} --max-length 48 --output-dir out"
    monkeypatch.setattr("sys.argv", f"{line} --use-cpu --max-steps 4 --eval-strategy steps --eval-steps 4".split())
    script = runpy.run_path(str(ROOT / "examples/squad.py"))
    assert len(script["held_out"]) > len(rows)
    decoded = script["squad"].decode(rows, script["outputs"])
    for ours, theirs in zip(decoded, xl.predict("out", rows)["predictions"], strict=True):
        assert ours == pytest.approx({name: theirs[name] for name in ours}, abs=1e-5)
    assert read_json("out/predictions.json") == {row["id"]: row["answer"] for row in decoded}
    assert [row["answer"] for row in pipeline("question-answering", "out")(rows)] == [row["answer"] for row in decoded]
    assert script["outputs"].metrics["test_f1"] == pytest.approx(xl.evaluate_task("out", file=rows)["f1"])


@pytest.mark.parametrize("cls", [xl.XLNetForQuestionAnswering, xl.XLNetForQuestionAnsweringSimple])
def test_decoding_without_answers_from_an_own_loop_and_from_wrong_outputs(cls):
    folder, rows = saved_with_tokenizer(cls, "model", n_layer=1), questions(9)
    model, bare = (
        cls.from_pretrained(folder),
        [{"question": row["question"], "context": row["context"]} for row in rows],
    )
    squad = xl.SquadFormat(model, AutoTokenizer.from_pretrained(folder), "squad_v2", max_length=48)

    def through_trainer(rows, **options):
        arguments = TrainingArguments("out", use_cpu=True, **options)
        return Trainer(model, arguments, squad.collate).predict(squad.features(rows))

    with torch.no_grad():
        own = model(**squad.collate(list(squad.features(bare))))
    expected = [row["answer"] for row in xl.predict(folder, bare, task="squad_v2", max_length=48)["predictions"]]
    for outputs in (own, through_trainer(bare), through_trainer(bare).predictions):
        assert [row["answer"] for row in squad.decode(bare, outputs)] == expected
    for others in (bare[1:], bare * 2):
        with pytest.raises(ValueError, match="features, but the outputs have"):
            squad.decode(others, own)
    with pytest.raises(ValueError, match="another order"):
        squad.decode(rows, through_trainer(rows, train_sampling_strategy="group_by_length"))
    lost = rows[0] | {"answers": {"text": ["iron"], "answer_start": [0]}}
    assert len(squad.features([lost, *rows], training=True)) == len(squad.features(rows))


def test_the_scorer_s_files():
    rows = questions(12)
    folder = saved_with_tokenizer(xl.XLNetForQuestionAnsweringSimple, "model", n_layer=1)
    model = xl.XLNetForQuestionAnsweringSimple.from_pretrained(folder)
    doubts = sorted(row["no_answer_score"] for row in xl.predict(model, rows)["predictions"])
    model.config.no_answer_threshold = (doubts[4] + doubts[5]) / 2
    files = xl.predict(model, [*rows, {"id": "blank"}], task="squad_v2", output_dir="v2")["files"]
    assert [Path(file).name for file in files] == ["squad_v2.jsonl", "predictions.json", "null_odds.json"]
    answers, odds = map(read_json, files[1:])
    table = map(json.loads, Path(files[0]).read_text(encoding="utf-8").splitlines())
    assert answers == {row["id"]: row["answer"] or "" for row in table}
    assert [key for key in answers if answers[key]] == [key for key in odds if odds[key] <= 0]
    assert sum(map(bool, answers.values())) == 5
    assert all(read_json(xl.predict(model, rows, output_dir="v1")["files"][-1]).values())
    Path("v1/squad.jsonl").unlink()
    with pytest.raises(FileExistsError, match="predictions.json"):
        xl.predict(model, rows, output_dir="v1")
    with pytest.raises(ValueError, match="row 13 repeats the id 'q0'"):
        xl.predict(model, rows * 2, output_dir="twice")
