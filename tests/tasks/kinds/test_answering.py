"""Questions: where their answers lie, their windows and their scores."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import saved_with_tokenizer, shared, story, tiny
from short_runs import SMALL
from task_files import CASES, data_of, fields, read
from transformers import AutoConfig, AutoTokenizer, pipeline

import transformers_xl as xl
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.runner import TaskRunner

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def test_answers_are_found_beside_their_offsets(saved):
    reading = read("squad", CASES / "answers.json")
    found = fields(reading, "labels", "starts")
    assert found == [(["dawn"], [19]), (["Leeds"], [45]), (["noon"], [54])] and reading.report.total("repaired") == 2
    rows = [
        {"question": "Who?", "context": "Ann and Ann", "answers": {"text": [text], "answer_start": [start]}}
        for text, start in (("Ann", 7), ("Bob", 7), ("Ann", None))
    ]
    training, validation = (read("squad_v2", saved("a.json", rows), split) for split in ("train", "validation"))
    assert fields(training, "labels", "starts") == [(["Ann"], [8])] and training.report.total("skipped") == 2
    assert len(validation.examples) == 3


@pytest.mark.parametrize(
    "text, start",
    [
        ("on the river", [16]),
        ("on the river", 16),
        (["on the river"], "16"),
        (["on the river"], []),
        ("on the river", None),
    ],
)
def test_an_answer_need_not_be_a_list_or_have_a_start(text, start):
    row = {"question": "Where?", "context": "The mill stands on the river.", "answers": {"text": text}}
    row["answers"]["answer_start"] = start
    assert fields(read("squad_v2", [row]), "labels", "starts") == [(["on the river"], [16])]
    with pytest.raises(ValueError, match="without the answer's text"):
        read("squad_v2", [row | {"answers": {"text": [], "answer_start": [16]}}])


def write_questions(name, count, seed):
    lines = filter(None, story(2 * count, seed).splitlines())
    rows = [
        {"id": str(n), "question": "who", "context": f"{line} {n}"}
        for n, line in zip(range(count), lines, strict=False)
    ]
    answers = ({"text": [], "answer_start": []}, {"text": ["the"], "answer_start": [0]})
    Path(name).write_text(
        "\n".join(json.dumps(row | {"answers": answers[row["context"].startswith("the")]}) for row in rows)
    )
    return name


def test_the_no_answer_threshold_has_not_seen_the_validation_questions():
    options = {"task": "squad_v2", "preset": "xlnet-tiny", "train_file": write_questions("train.jsonl", 1200, 0)}
    options |= {"config_overrides": SMALL, "eval_strategy": "no", "save_strategy": "no", "max_steps": 2}
    thresholds = set()
    for seed in (1, 2):
        file = write_questions(f"{seed}.jsonl", 30, seed)
        results = xl.finetune(output_dir=f"out{seed}", validation_file=file, **options)
        assert results["train_examples"] == 1140
        assert results["f1"] == xl.evaluate_task(f"out{seed}", "squad_v2", file=file)["f1"] <= results["best_f1"]
        thresholds.add(AutoConfig.from_pretrained(f"out{seed}").no_answer_threshold)
    assert len(thresholds) == 1 and thresholds != {0}


def test_threads_get_the_answers_of_one():
    folder = saved_with_tokenizer(xl.XLNetForQuestionAnswering, "model", n_layer=1)
    answer, tokenizer = pipeline("question-answering", folder), AutoTokenizer.from_pretrained(folder)

    def call(n):
        text = story(3 + n % 5, n)
        ids = tokenizer(text, truncation=True, max_length=8 + n % 7).input_ids
        return answer(question="who sold it", context=text, max_seq_len=32 + n % 3 * 16), ids

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(96))) == list(map(call, range(96)))


@pytest.mark.parametrize("task", ["squad", "squad_v2"])
def test_gold_positions_survive_tokenizer_windows_and_decoder(task):
    examples = data_of(task, shared("squad")).read("validation")[""].examples
    examples = examples if os.environ.get("TRANSFORMERS_XL_THOROUGH") else examples[::10]
    model, tokenizer = tiny(xl.XLNetForQuestionAnswering), xl.XLNetTokenizer.from_pretrained(shared("xlnet-spiece"))
    runner, predictions = TaskRunner(TASKS[task], model, tokenizer, 256, 96), {"beam": [], "simple": []}
    examples, format = runner.task.with_targets(examples, []), runner.format

    def beams(window):
        found = {f"{end}_top_index": np.array([window.inputs[f"{end}_positions"]]) for end in ("start", "end")}
        return found | {
            "start_top_log_probs": np.zeros(1),
            "end_top_log_probs": np.zeros(1),
            "cls_logits": np.array(window.inputs["is_impossible"] - 0.5),
        }

    def logits(window):
        return {
            f"{end}_logits": 20.0 * (np.arange(256) == window.inputs[f"{end}_positions"]) for end in ("start", "end")
        }

    for first in range(0, len(examples), 1000):
        for example, windows in zip(examples[first:], runner.features(examples[first : first + 1000]), strict=False):
            assert all(
                window.inputs["input_ids"][-2:].tolist() == [4, 3] and window.tokens.sides[0] == 0 for window in windows
            )
            for head, output in (("beam", beams), ("simple", logits)):
                predictions[head].append(format.decode(example, windows, [output(window) for window in windows]))
    scores = {head: runner.task.score(format, examples, rows)["f1"] for head, rows in predictions.items()}
    print(scores)
    assert min(scores.values()) >= 98
