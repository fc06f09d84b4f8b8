"""Tags, labels and answers in the layouts in which people publish them."""

import re
from pathlib import Path

import datasets
import pytest

from transformers_xl.reading.files import File
from transformers_xl.reading.findings import Reading
from transformers_xl.reading.labels import label_names, with_label_ids
from transformers_xl.reading.readers import read_examples
from transformers_xl.reading.task_data import TaskData
from transformers_xl.tasks.catalogue import task_named
from transformers_xl.tasks.models import with_columns

CASES = Path(__file__).parent / "cases"
WORDS, TAGS = ["Acme", "Flour", "won"], ["B-ORG", "I-ORG", "O"]


def job(task, text=None, pair=None, label=None, **options):
    return with_columns(task_named(task), text, pair, label, **options)


def read(task, path, split="train", **options):
    return TaskData(job(task, **options), files={split: path}).read(split)[""]


def fields(reading, *names):
    return [tuple(example[name] for name in names) for example in reading.examples]


def unlabelled(task, path, known=(), **options):
    return list(read_examples(job(task, **options), File(path), False, Reading(), known))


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
    sentences = fields(read("ner", CASES / name, **options), "words", "tags")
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
    assert fields(read("ner", saved(name, content)), "words", "tags") == [(WORDS, TAGS)]


def test_class_ids_get_the_names_of_the_file_or_the_user(saved, tmp_path):
    names = ["O", "B-ORG", "I-ORG", "B-LOC"]
    rows = [{"tokens": WORDS, "ner_tags": [1, 2, 0]}]
    table = datasets.Dataset.from_list(rows).cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names)))
    table.to_parquet(tmp_path / "a.parquet")
    stored = read("ner", tmp_path / "a.parquet")
    assert fields(stored, "tags") == fields(read("ner", saved("a.jsonl", rows), labels=names), "tags") == [(TAGS,)]
    assert label_names(job("ner"), stored) == names
    assert with_label_ids(job("ner"), stored, names[::-1])[0]["labels"] == [2, 1, 3]
    assert with_label_ids(job("ner"), stored, list("0123"))[0]["labels"] == [1, 2, 0]  # A model that knows only ids.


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


@pytest.mark.parametrize("content", [(CASES / "kinds.csv").read_text(), ",format,note\n0,,a\n\n1,text,b\n2,photo,c\n"])
def test_a_cell_of_data_is_no_header(content, saved):
    with pytest.raises(ValueError, match="row 1 has no column 'text'"):
        unlabelled("classification", saved("a.csv", content))


def test_columns_by_number(saved):
    rows = fields(read("classification", CASES / "no-header.tsv", text="2", label="1"), "text", "label")
    assert len(rows) == 4 and rows[0] == ("the bread was fresh", "pos")
    for name, content, options in [
        ("digits.csv", "1,a\n2,b\n", {"text": "2", "label": "1"}),
        ("header.csv", "stars;review\n1;a\n2;b\n", {"text": "2", "label": "1", "header": True}),
        ("mixed.csv", "label,review\n1,a\n2,b\n", {"text": "2"}),
        ("pandas.csv", ",0,1\n0,a,1\n1,b,2\n", {"text": "0", "label": "1"}),
    ]:
        assert fields(read("classification", saved(name, content), **options), "text", "label") == [
            ("a", "1"),
            ("b", "2"),
        ]


def test_a_text_file_is_read_for_prediction_as_it_would_be_for_training(saved):
    def words(content, known=()):
        return [row.get("words") or row["text"] for row in unlabelled("ner", saved("a.txt", content), known)]

    assert words("Acme B-ORG\nwon O\n\nIt O\n") == words("Acme\nwon\n\nIt\n") == [["Acme", "won"], ["It"]]
    assert words("Acme NOUN\nwon VERB\n", known=["NOUN", "VERB"]) == [["Acme", "won"]]
    assert words("Acme won\n\nIt closed\n") == ["Acme won", "", "It closed"]
    for content, text in [("text\tlabel\nfine, yes\tpos\n", None), ("pos\tfine, yes\n", "2"), ("fine, yes\n", None)]:
        assert [row["text"] for row in unlabelled("classification", saved("a.txt", content), text=text)] == [
            "fine, yes"
        ]


def test_a_whole_number_is_one_label_however_it_is_spelt(saved):
    reading = read("classification", saved("a.csv", "text,label\na,1.0\nb,10\nc,1\nd,-1\ne,10.00\n"))
    names = label_names(job("classification"), reading)
    assert names == ["-1", "1", "10"] and reading.total("mended") == 2
    assert [row["labels"] for row in with_label_ids(job("classification"), reading, names)] == [1, 2, 1, 0, 2]
    codes = read("classification", saved("a.csv", "text,label\na,2.1\nb,2.10\n"))
    with pytest.raises(ValueError, match="spells it '2.1'.*--labels"):
        label_names(job("classification"), codes)
    assert [row["labels"] for row in with_label_ids(job("classification"), codes, ["2.1", "2.10"])] == [0, 1]


def test_an_accent_is_one_letter_however_it_is_stored(saved):
    reading = read("classification", saved("a.csv", "text,label\na,caf\u00e9\nb,bar\nc,cafe\u0301\n"))
    names = label_names(job("classification"), reading)
    assert [row["labels"] for row in with_label_ids(job("classification"), reading, names)] == [1, 0, 1]


def test_gaps_and_half_characters_are_counted(saved):
    pairs = read("classification", CASES / "pairs.tsv", text="first", pair="second")
    assert len(pairs.examples) == 3 and re.match(r"1 with one side.*row 3", dict(pairs.notes())["kept"])
    rows = [{"text": "ok \ud83d", "label": 1}, {"label": 0}, *[{"text": "fine", "label": 0}] * 10]
    reading = read("classification", saved("a.jsonl", rows))
    assert reading.examples[0]["text"] == "ok \ufffd" and len(reading.examples) == 11
    assert (reading.total("mended"), reading.total("skipped")) == (1, 1)


@pytest.mark.parametrize(
    "name, content, options",
    [
        ("a.jsonl", [{"text": "x", "labels": own} for own in (["a", "b c"], [], ["b c"])], {}),
        ("a.csv", 'text,labels\nx,"a, b c"\nx,\nx,b c\n', {}),
        ("a.csv", "text,label\nx,a|b c\nx,\nx,b c\n", {}),
        ("a.csv", "text,tags\nx,\"['a', 'b c']\"\nx,[]\nx,['b c']\n", {}),
        ("a.csv", "text,labels\nx,a/b c\nx,\nx,b c\n", {"separator": "/"}),
        ("a.tsv", "text\tlabels\nx\t0,1\nx\t\nx\t1\n", {"labels": ["a,b c"]}),
        ("a.jsonl", [{"text": "x", "labels": own} for own in ([1, 1], [0, 0], [0, 1])], {"labels": ["a", "b c"]}),
    ],
)
def test_several_labels_in_a_row(name, content, options, saved):
    assert fields(read("multi-label", saved(name, content), **options), "label") == [(["a", "b c"],), ([],), (["b c"],)]


def test_answers_are_found_beside_their_offsets(saved):
    reading = read("squad", CASES / "answers.json")
    found = [(row["answers"]["text"], row["answers"]["answer_start"]) for row in reading.examples]
    assert found == [(["dawn"], [19]), (["Leeds"], [45]), (["noon"], [54])] and reading.total("mended") == 2
    rows = [
        {"question": "Who?", "context": "Ann and Ann", "answers": {"text": [text], "answer_start": [start]}}
        for text, start in (("Ann", 7), ("Bob", 7), ("Ann", None))
    ]
    training, validation = (read("squad_v2", saved("a.json", rows), split) for split in ("train", "validation"))
    assert fields(training, "answers") == [({"text": ["Ann"], "answer_start": [8]},)] and training.total("skipped") == 2
    assert len(validation.examples) == 3


@pytest.mark.parametrize(
    "cells, options",
    [
        (["('a', 'b')", "()", "('b',)"], {}),
        (["{'b', 'a'}", "set()", "{'b'}"], {}),
        ([{"choices": ["a", "b"]}, {"choices": []}, "b"], {}),
        (['{"choices": ["a", "b"]}', "", "b"], {}),
        (["a#b", "", "b"], {"separator": "#"}),
        ([[True, True], [False, False], [False, True]], {"labels": ["a", "b"]}),
        (["[True, True]", "[False, False]", "False,True"], {"labels": ["a", "b"]}),
    ],
)
def test_labels_as_other_tools_write_them(cells, options, saved):
    path = saved("a.jsonl", [{"text": "x", "label": cell} for cell in cells])
    assert fields(read("multi-label", path, **options), "label") == [(["a", "b"],), ([],), (["b"],)]


@pytest.mark.parametrize(
    "cells, message",
    [
        (["a#b", "b"], "'a#b'.*--label-separator"),
        (["a b", "a", "b"], "'a b'.*--label-separator"),
        ([True, False], "repeat --label-column"),
        ([[1, 0, 0], [0, 1]], "every row"),
        (['c("a", "b")'], "row 1 has the labels"),
        (["{'a': True}"], "row 1 has the labels"),
        ([{"a": True}], "row 1.*not a dict"),
    ],
)
def test_labels_that_would_become_wrong_classes(cells, message, saved):
    with pytest.raises(ValueError, match=message):
        read("multi-label", saved("a.jsonl", [{"text": "x", "label": cell} for cell in cells]))


def test_a_column_for_each_label(saved):
    path = saved("a.tsv", "ID\tText\tjoy\tanger\tfear\n1\tx\t1\t0\t0\n2\ty\t0\tTRUE\t1\n")
    reading = read("multi-label", path, label=["joy", "ANGER"])
    assert fields(reading, "label") == [(["joy"],), (["anger"],)]
    assert label_names(job("multi-label"), reading) == ["joy", "anger"]
    assert fields(read("multi-label", path, label=["3", "5"], labels=["up,down"]), "label") == [(["up"],), (["down"],)]
    for task, names, message in [
        ("multi-label", ["joy", "ID"], "row 3: 'ID' is '2'"),
        ("multi-label", ["joy", "love"], "no column 'love'.*--label-column"),
        ("classification", ["joy", "fear"], "--task multi-label"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(task, path, label=names)


def test_one_label_in_a_list(saved):
    rows = [{"text": "x", "label": ["pos"]}, {"text": "y", "label": {"choices": ["neg"]}}]
    assert fields(read("classification", saved("a.jsonl", rows)), "label") == [("pos",), ("neg",)]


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
    examples = with_label_ids(job("multiple-choice"), reading, [])
    assert [(row["options"], row["labels"]) for row in examples] == [(["wet", "dry"], 0), (["wet", "dry"], 1)]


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
    assert fields(read("ner", path), "words", "tags") == [([*WORDS, "."], [*TAGS, "O"]), (["It", "closed"], ["O", "O"])]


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
