"""Tagged text in the layouts in which people publish it, its windows and its entities."""

import json
from pathlib import Path

import datasets
import pytest
from helpers import story
from short_runs import run
from task_files import CASES, fields, names_in, read, targets, unlabelled

import transformers_xl as xl

WORDS, TAGS = ["Acme", "Flour", "won"], ["B-ORG", "I-ORG", "O"]
pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


@pytest.mark.parametrize(
    "name, options, words, tags",
    [
        ("tags.jsonl", {}, "Acme Flour opened in Leeds|It closed .", "B-ORG I-ORG O O B-LOC|O O O"),
        ("treebank.conllu", {}, "Mills do n't fly .", "NOUN AUX PART VERB PUNCT"),
        ("treebank.conllu", {"text": "lemma", "label": "xpos"}, "mill do not fly .", "NNS VBP RB VB ."),
        ("numbered.tsv", {"label": "3"}, "Die Mühle Bremen schließt", "O B-ORG I-ORG O"),
        ("numbered.tsv", {"text": "2", "label": "4"}, "Die Mühle Bremen schließt", "O O B-LOC O"),
        ("comments.conll", {}, "Acme is # 1|Leeds  floods", "B-ORG O O O|B-LOC O O"),
    ],
)
def test_tagged_files(name, options, words, tags):
    sentences = fields(read("ner", CASES / name, **options), "text", "labels")
    assert ["|".join(map(" ".join, column)) for column in zip(*sentences, strict=True)] == [words, tags]


@pytest.mark.parametrize(
    "name, content",
    [
        ("2003.txt", "-DOCSTART- -X- -X- O\n\nAcme NNP B-NP B-ORG\nFlour NNP I-NP I-ORG\nwon VBD B-VP O\n"),
        ("tags first.bio", "B-ORG\tAcme\nI-ORG\tFlour\nO\twon\n"),
        ("header.tsv", "TOKEN\tNE\nAcme\tB-ORG\n# note = 1\nFlour\tI-ORG\nwon\tO\n"),
        ("comment.conll", "# newdoc\nAcme B-ORG\r\nFlour I-ORG\r\nwon O\r\n"),
        ("source.conll", "#\tnewspaper\nAcme\tB-ORG\nFlour\tI-ORG\nwon\tO\n"),
        ("numbered.tsv", "0\tAcme\tB-ORG\t-\n1\tFlour\tI-ORG\t-\n2\twon\tO\t-\n"),
        ("spaced.tsv", "text\ttags\nAcme Flour won\tB-ORG I-ORG O\n"),
        ("pandas.csv", f'tokens,ner_tags\n"{WORDS}","{TAGS}"\n'),
        ("numpy.csv", "tokens,ner_tags\n['Acme' 'Flour' 'won'],['B-ORG' 'I-ORG' 'O']\n"),
        ("other keys.json", [{"words": WORDS, "labels": TAGS}, {"words": [], "labels": []}]),
    ],
)
def test_each_layout_gives_the_same_sentence(name, content, saved):
    assert fields(read("ner", saved(name, content)), "text", "labels") == [(WORDS, TAGS)]


def test_class_ids_get_the_names_of_the_file_or_the_user(saved, tmp_path):
    names = ["O", "B-ORG", "I-ORG", "B-LOC"]
    rows = [{"tokens": WORDS, "ner_tags": [1, 2, 0]}]
    table = datasets.Dataset.from_list(rows).cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names)))
    table.to_parquet(tmp_path / "a.parquet")
    stored = read("ner", tmp_path / "a.parquet")
    assert fields(stored, "labels") == fields(read("ner", saved("a.jsonl", rows), labels=names), "labels") == [(TAGS,)]
    assert names_in("ner", stored) == names
    assert targets("ner", stored, names[::-1])[0] == [2, 1, 3]
    assert targets("ner", stored, list("0123"))[0] == [1, 2, 0]  # A model that knows only ids.


def test_a_text_file_is_read_for_prediction_as_it_would_be_for_training(saved):
    def words(content, known=()):
        return [row.text for row in unlabelled("ner", saved("a.txt", content), known)]

    assert words("Acme B-ORG\nwon O\n\nIt O\n") == words("Acme\nwon\n\nIt\n") == [["Acme", "won"], ["It"]]
    assert words("Acme NOUN\nwon VERB\n", known=["NOUN", "VERB"]) == [["Acme", "won"]]
    assert words("Acme won\n\nIt closed\n") == ["Acme won", "", "It closed"]
    for content, text in [("text\tlabel\nfine, yes\tpos\n", None), ("pos\tfine, yes\n", "2"), ("fine, yes\n", None)]:
        assert [row.text for row in unlabelled("classification", saved("a.txt", content), text=text)] == ["fine, yes"]


@pytest.mark.parametrize(
    "key, span",
    [
        ("label", [0, 10, "ORG"]),
        ("label", {"start": 0, "end": 11, "text": "Acme Flour ", "labels": ["ORG"]}),
        ("entities", {"id": 3, "start_offset": 0, "end_offset": 10, "label": "ORG"}),
        ("spans", {"start": 0, "end": 10, "label": "ORG"}),
    ],
)
def test_entities_as_character_spans(key, span, saved):
    path = saved("a.jsonl", [{"text": "Acme Flour won.", key: [span]}, {"text": "It closed", key: []}])
    assert fields(read("ner", path), "text", "labels") == [
        ([*WORDS, "."], [*TAGS, "O"]),
        (["It", "closed"], ["O", "O"]),
    ]


@pytest.mark.parametrize(
    "spans, message",
    [
        ([[0, 9, "ORG"]], "'Acme Flou'.*whole words"),
        ([[0, 10, "ORG"], [5, 10, "FOOD"]], "overlaps"),
        ([[0, 99, "ORG"]], "inside the text"),
    ],
)
def test_spans_that_no_tags_can_spell(spans, message, saved):
    with pytest.raises(ValueError, match=f"row 1 has the entity.*{message}"):
        read("ner", saved("a.jsonl", [{"text": "Acme Flour won", "label": spans}]))


def test_bare_tag_ids_get_no_f1():
    rows = [
        {"tokens": line.split(), "tags": [int("o" in word) for word in line.split()]} for line in story(8).split("\n")
    ]
    for name, own in (("a.jsonl", rows[:4]), ("b.jsonl", rows[2:])):
        Path(name).write_text("\n".join(map(json.dumps, own)))
    options = {"task": "token-classification", "train_file": "a.jsonl", "validation_file": "b.jsonl", "eval_steps": 2}
    results = run("finetune", **options)
    assert "accuracy" in results and not {"f1", "precision", "recall", "per_class"} & set(results)
    assert "f1" not in Path("out/README.md").read_text()
    named = [
        xl.evaluate_task("out", options["task"], file="b.jsonl", labels=["O", "B-X"], batch_size=n) for n in (1, 5)
    ]
    assert named[0]["accuracy"] == results["accuracy"] and "f1" in named[0]
    assert named[0]["loss"] == pytest.approx(named[1]["loss"], abs=1e-5)
