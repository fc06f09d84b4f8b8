"""Multiple choice: options, answers and blanks."""

from pathlib import Path

import pytest
from helpers import REFERENCE, saved_with_tokenizer, shared
from short_runs import run
from task_files import fields, read, targets

import transformers_xl as xl
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.kinds.choice import Question
from transformers_xl.tasks.splits import hold_out

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
XLNET = {"preset": "xlnet-tiny", "tokenizer": REFERENCE / "spiece.model", "max_steps": 1}


@pytest.mark.parametrize(
    "name, content, options",
    [
        ("a.csv", "question,A,B,answer\nq,wet,dry,a\nq,wet,dry,B\n", {}),
        ("a.csv", "id,prompt,option_2,option_1,label\n7,q,dry,wet,1\n8,q,dry,wet,2\n", {}),
        ("a.tsv", "question\tending0\tending1\tgold\nq\twet\tdry\t0\nq\twet\tdry\t1.0\n", {"label": "gold"}),
        (
            "a.csv",
            "question,options,answer\n" + "".join(f"q,\"['wet', 'dry']\",{n}\n" for n in "xy"),
            {"labels": "x,y"},
        ),
        ("a.jsonl", [{"question": "q", "choices": ["wet", "dry"], "answer": index} for index in (0, 1)], {}),
    ],
)
def test_multiple_choice(name, content, options, saved):
    reading = read("multiple-choice", saved(name, content), **options)
    assert fields(reading, "options") == [(["wet", "dry"],)] * 2 and targets("multiple-choice", reading, []) == [0, 1]


def test_multiple_choice_that_is_in_doubt(saved):
    path = saved("a.csv", "story,question,A,B,C,answer\ns,q,x,y,z,1\ns,q,x,y,z,2\n")
    assert fields(read("race", path, labels=["1,2,3"]), "text", "label") == [("s", "A"), ("s", "B")]
    for content, message in [
        (path.read_text(), "--labels 0,1,2 or --labels 1,2,3"),
        ("question,A,B,answer\n1+1,2,1,2\n", "--labels"),  # The answer may be an option's text.
        ("question,A,B,answer\nq,x,y,0\nq,x,y,n/a\n", "row 3 has the answer 'n/a'"),
        ("question,A,C,answer\nq,x,y,A\n", "a column for each option"),
        ('question,options,answer\nq,"[1, 2]",A\nq,"[1, 2, 3]",A\n', "row 3 has 3 options"),
    ]:
        with pytest.raises(ValueError, match=message):
            read("race", saved("b.csv", content))


@pytest.mark.parametrize(
    "question, expected",
    [
        ("It stands on the ____.", "It stands on the \\1."),
        ("_ and _", "\\1 and \\1"),
        ("What is max_len or __init__?", "What is max_len or __init__? \\1"),
        ("max_len is _ .", "max_len is \\1 ."),
        ("It is___here", "It is\\1here"),
        ("It stands there because_.", "It stands there because\\1."),
        ("水車在__上", "水車在\\1上"),
    ],
)
def test_a_run_of_underscores_is_one_blank(question, expected):
    assert Question("", question, ["\\1"]).sequences == [("", expected)]


def test_multiple_choice_from_csv():
    Path("a.csv").write_text("question,A,B,C,answer\nwater is,wet,dry,hot,1\nsand is,wet,dry,hot,2\n")
    run("finetune", task="multiple-choice", train_file="a.csv", labels=["1,2,3"], **XLNET)
    rows = xl.predict("out", "a.csv")["predictions"]
    assert all(row["option"] == row[row["label"]] for row in rows)
    right = [row["label"] == "ABC"[int(row["answer"]) - 1] for row in rows]
    assert xl.evaluate_task("out", "multiple-choice", file="a.csv")["accuracy"] == sum(right) / 2


def test_race_s_two_parts_are_scored_apart():
    model, options = saved_with_tokenizer(xl.XLNetForMultipleChoice, "model"), {"max_length": 16, "batch_size": 64}
    scores = xl.evaluate_task(model, "race", data_dir=shared("RACE"), **options)
    for level in ("middle", "high"):
        alone = xl.evaluate_task(model, "race", file=shared(f"RACE/dev/{level}"), **options)
        assert scores[f"{level}_accuracy"] == alone["accuracy"]
    assert scores["middle_accuracy"] != scores["high_accuracy"]


def test_a_split_keeps_a_passage_s_questions_together_but_parts_those_without_one():
    alone = [Question("", f"q{number}", ["wet", "dry"]) for number in range(20)]
    assert [len(part) for part in hold_out(TASKS["multiple-choice"], alone, 0.25)] == [15, 5]
    on_passages = [Question(f"p{number % 4}", f"q{number}", ["wet", "dry"]) for number in range(20)]
    kept, held = ({row.text for row in part} for part in hold_out(TASKS["multiple-choice"], on_passages, 0.25))
    assert len(held) == 1 and not kept & held
