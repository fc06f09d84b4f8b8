"""A good score, or a plausible label, never comes from something that the model did not read."""

from pathlib import Path

import pytest
from helpers import saved_with_tokenizer, story
from short_runs import run
from sklearn.metrics import average_precision_score

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
LINES = sorted(set(filter(None, story(90).splitlines())))
CHINESE = ["".join(chr(0x4E00 + line * step) for step in range(1, 9)) for line in range(24)]


def named(cls, labels):
    return saved_with_tokenizer(cls, "model", id2label=dict(enumerate(labels)))


@pytest.mark.parametrize(
    "tags", ["o B-PER I-PER", "0 B-PER I-PER", "o b-PER i-PER", "OUT B-PER I-PER", "o PER LOC", "other PER LOC"]
)
def test_another_spelling_of_o_gives_the_same_scores_and_entities(tags):
    found = []
    for names in (tags.split(), ["O", *tags.upper().split()[1:]]):
        model = named(xl.XLNetForTokenClassification, names)
        rows = [{"tokens": line.split(), "tags": names[1:] + names[:1] * (line.count(" ") - 1)} for line in LINES]
        entities = [row["entities"] for row in xl.predict(model, LINES[:9])["predictions"]]
        found.append((xl.evaluate_task(model, file=rows), entities))
    assert found[0] == found[1]


@pytest.mark.parametrize("rare, common, positive", [("fraud", "legit", "fraud"), ("z", "a", "z"), ("0", "1", "1")])
def test_average_precision_is_that_of_the_rarer_class(rare, common, positive):
    rows = [{"text": line, "label": common if index % 10 else rare} for index, line in enumerate(LINES)]
    results = run("finetune", train_file=rows[:30], validation_file=rows[30:])
    scores = [row["scores"][positive] for row in xl.predict("out", rows[30:], all_scores=True)["predictions"]]
    expected = average_precision_score([row["label"] == positive for row in rows[30:]], scores)
    assert (results["average_precision"], results["positive_class"]) == (pytest.approx(expected), positive)
    card = Path("out/README.md").read_text()
    assert f"average_precision of {positive}" in card and f"class | {positive} |" in card


def answered(text):
    return {"question": text, "context": text, "answers": {"text": [text[:2]], "answer_start": [0]}}


ROWS = {
    "classification": (xl.XLNetForSequenceClassification, lambda text: {"text": text, "label": ord(text[2]) % 2}),
    "token-classification": (xl.XLNetForTokenClassification, lambda text: {"tokens": [text, text], "tags": [0, 1]}),
    "squad": (xl.XLNetForQuestionAnsweringSimple, answered),
    "multiple-choice": (xl.XLNetForMultipleChoice, lambda t: {"question": t, "options": [t, t[1:]], "answer": "A"}),
}


@pytest.mark.parametrize("task", ROWS)
def test_every_job_stops_on_an_unknown_language_and_a_single_row_is_marked(task):
    cls, row_of = ROWS[task]
    model, known, unknown = saved_with_tokenizer(cls, "model"), list(map(row_of, LINES)), list(map(row_of, CHINESE))
    start = {"task": task, "model": model, "output_dir": "out", "max_steps": 1}
    for job in (
        lambda: xl.finetune(**start, train_file=unknown),
        lambda: xl.finetune(**start, train_file=known, test_file=unknown),
        lambda: xl.evaluate_task(model, task, file=unknown),
        lambda: xl.predict(model, unknown, task=task),
    ):
        with pytest.raises(ValueError, match="does not know .*--tokenizer char"):
            job()
    results = xl.predict(model, [*known[:2], unknown[1]], task=task)
    assert [row["unknown_text"] for row in results["predictions"]] == [False, False, True]
    assert results["unknown_text"] == xl.predict(model, unknown[1:2], task=task)["unknown_text"] == 1


def test_digits_do_not_hide_an_unknown_language_and_emoji_are_none():
    texts = [f"{CHINESE[1]} 1901", "the miller sold 👍👍👍👍", "<unk> <unk>", *LINES]
    rows = xl.predict(saved_with_tokenizer(xl.XLNetForSequenceClassification, "model"), texts)["predictions"]
    assert [row["unknown_text"] for row in rows[:3]] == [True, False, False]


def test_a_small_vocabulary_of_words_may_lack_many():
    run("finetune", max_steps=1)
    assert xl.predict("out", ["the baker sold bread", "a cook saw soup"])["unknown_text"] == 0
    with pytest.raises(ValueError, match="does not know"):
        xl.predict("out", CHINESE)
