"""What every kind does with labels."""

from pathlib import Path

import pytest
from task_files import CASES, data_of, names_in, read, targets

from transformers_xl.files.record import fingerprint
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.predictions import Inputs

WORDS, TAGS = ["Acme", "Flour", "won"], ["B-ORG", "I-ORG", "O"]
pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
SQUAD = '{"data": [{"paragraphs": [{"context": "a b", "qas": [{"id": "1", "question": "q"%s}]}]}]}'
RACE = '{"article": "a", "questions": ["q", "r"], "options": [["x", "y"], ["x", "y"]]%s}'


@pytest.mark.parametrize(
    "task, name, content, options, message",
    [
        ("ner", "numbered.tsv", None, {}, "may hold the tags: 3 has 'O', 'B-ORG'.*4 has.*--label-column"),
        ("ner", "treebank.conllu", None, {"label": "NER"}, "no column 'NER'.*'UPOS'"),
        ("ner", "a.conll", "doc 0 Acme B-ORG\ndoc 1 won O\n", {}, "may hold the words.*--text-column"),
        ("ner", "a.tsv", "sentence\tword\ttag\ns1\tAcme\tB-ORG\ns1\twon\tO\n", {}, "may hold the words"),
        ("ner", "a.conll", "Acme O\nwon\nagain O\n", {}, "row 2 has a word without a tag"),
        ("ner", "a.txt", "Acme won the cup\nIt closed\nNobody came at all\n", {}, "row 2 has 2 fields"),
        ("ner", "a.jsonl", [{"tokens": WORDS, "ner_tags": ["O"]}], {}, "row 1 has 3 words and 1 tags"),
        ("ner", "a.csv", "text,tag\n" + "Acme,B-ORG\nwon,O\n" * 6, {}, "just one word"),
        ("classification", "kinds.csv", None, {}, "row 1 has no column 'text'; it has 'number', 'format', 'message'"),
        ("classification", "no-header.tsv", None, {}, "no column 'text'.*a number from 1"),
        ("classification", "no-header.tsv", None, {"text": "1", "label": "0"}, "no column '0'.*from 1"),
        ("classification", "a.csv", "a,kind\nx,p\ny,q\nz,p\n", {"text": "1", "label": "2"}, "row 1 may be a header"),
        ("classification", "a.jsonl", [{"text": "x", "label": ["a", "b"]}], {}, "--task multi-label"),
        ("multi-label", "a.tsv", "text\tlabels\nx\ta, b|c\n", {}, "--label-separator"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(task, name, content, options, message, saved):
    with pytest.raises(ValueError, match=message):
        read(task, saved(name, content) if content else CASES / name, **options)


def test_a_whole_number_is_one_label_however_it_is_spelt(saved):
    reading = read("classification", saved("a.csv", "text,label\na,1.0\nb,10\nc,1\nd,-1\ne,10.00\n"))
    names = names_in("classification", reading)
    assert names == ["-1", "1", "10"] and reading.report.total("repaired") == 2
    assert targets("classification", reading, names) == [1, 2, 1, 0, 2]
    codes = read("classification", saved("a.csv", "text,label\na,2.1\nb,2.10\n"))
    with pytest.raises(ValueError, match="spells it '2.1'.*--labels"):
        names_in("classification", codes)
    assert targets("classification", codes, ["2.1", "2.10"]) == [0, 1]


def test_an_accent_is_one_letter_however_it_is_stored(saved):
    reading = read("classification", saved("a.csv", "text,label\na,caf\u00e9\nb,bar\nc,cafe\u0301\n"))
    names = names_in("classification", reading)
    assert targets("classification", reading, names) == [1, 0, 1]


@pytest.mark.parametrize(
    "task, name, content, is_labelled",
    [
        ("classification", "a.csv", "text,label\na,pos\nb,pos\n", True),
        ("classification", "a.csv", "text,label\na,\nb,\n", False),
        ("classification", "a.csv", "text,label\na,?\nb,?\n", False),
        ("classification", "a.jsonl", '{"text": "a", "label": -1}\n{"text": "b", "label": -1}', False),
        ("classification", "a.csv", "id,text\n1,a\n2,b\n", False),
        ("classification", "a.txt", "a, b\nc, d\n", False),
        ("regression", "a.csv", "text,label\na,0\nb,0\n", False),
        ("regression", "a.csv", "text,label\na,0\nb,1.5\n", True),
        ("cola", "a.tsv", "x\t1\t\ta\ny\t0\t*\tb\n", True),
        ("cola", "a.tsv", "index\tsentence\n0\ta\n1\tb\n", False),
        ("wnut17", "a.conll", "a O\nb B-X\n\nc O\n", True),
        ("wnut17", "a.conll", "a O\nb O\n\nc O\n", False),
        ("wnut17", "a.conll", "a DT\nb NN\n\nc NN\n", False),
        ("wnut17", "a.jsonl", '{"tokens": ["a", "b"], "ner_tags": ["O", "B-X"]}', True),
        ("wnut17", "a.csv", "tokens,tags\na b,O B-X\n", True),
        ("wnut17", "a.csv", "tokens,tags\na b,O O\nc,O\n", False),
        ("squad_v2", "a.json", SQUAD % ', "answers": [{"text": "a", "answer_start": 0}]', True),
        ("squad_v2", "a.json", SQUAD % ', "answers": []', False),
        ("race", "a.json", RACE % ', "answers": ["A", "B"]', True),
        ("race", "a.json", RACE % "", False),
    ],
)
def test_placeholders_are_no_labels(task, name, content, is_labelled):
    Path(name).write_text(content)
    inputs = Inputs(TASKS[task], data_of(task, files={"test": name}).sources("test")[""], ["pos", "O", "B-X"])
    assert TASKS[task].has_labels(inputs.examples(), inputs.known_labels) == is_labelled


@pytest.mark.parametrize(
    "task, name, content, expected",
    [
        ("ner", "tags.jsonl", None, "1f8dcbc6"),
        ("ner", "comments.conll", None, "8119b083"),
        ("squad", "answers.json", None, "7054b756"),
        ("multi-label", "a.csv", 'text,label\nx,"a, b"\ny,\n', "012f331b"),
        ("race", "a.csv", "question,A,B,answer\nq,wet,dry,1\nq,wet,dry,2\n", "1fd5d958"),
        ("regression", "a.csv", "text,label\nx, 1.5\n", "1c8a86b3"),
    ],
)
def test_data_has_the_fingerprint_that_release_0_3_stored(task, name, content, expected, saved):
    examples = read(task, saved(name, content) if content else CASES / name).examples
    assert fingerprint(map(data_of(task).task.content, examples)).startswith(expected)
