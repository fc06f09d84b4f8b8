"""Corpora: every source, and every tokenizer."""

import csv
import gzip
import json
import pickle
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import REFERENCE, hub_model, story
from short_runs import run
from tokenizers import Tokenizer, decoders, models, normalizers, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

import transformers_xl as xl
from transformers_xl.language import corpus as corpus_module
from transformers_xl.language import sources

DOCUMENTS = [
    "class Mill:\n    wheel = 1\n\n    def turn(self):\n        pass\n",
    "Dear reader,\r\n\r\n\tthe river rose. 河  ",
    "one line",
]
pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(story(150))
    return tmp_path / "text.txt"


@pytest.fixture(scope="module", params=["gpt2", "prefixed", "python"])
def other_tokenizer(request):
    if request.param == "gpt2":
        return AutoTokenizer.from_pretrained(hub_model("distilbert/distilgpt2"))
    if request.param == "python":
        return ByT5Tokenizer()
    backend = Tokenizer(models.BPE())  # Like Llama's, it puts a space before each text, and merges across words.
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    backend.train_from_iterator([*DOCUMENTS, story(50)], trainers.BpeTrainer(vocab_size=120, show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def verbatim(tokenizer, documents):
    rows = tokenizer(documents, add_special_tokens=False).input_ids
    return [token for row in rows for token in [*row, tokenizer.eos_token_id]]


@pytest.mark.parametrize("unit", ["word", "char", "byte", "xlnet"])
def test_every_way_of_saving_a_text_gives_one_corpus(unit, tmp_path, monkeypatch):
    clean = story(80) + "café\n"
    lines = clean.splitlines()
    tokenizer = (
        xl.XLNetTokenizer.from_text(lines, 70) if unit == "xlnet" else xl.TransfoXLTokenizer.from_text(lines, unit)
    )
    forms = {
        "clean.txt": clean.encode(),
        "windows.txt": clean.replace("\n", "\r\n").encode("utf-8-sig"),
        "unended [1].txt": clean.encode()[:-1],
        "packed.txt.gz": gzip.compress(clean.encode()),
        "records.json": "".join(json.dumps({"text": line}) + "\n" for line in lines).encode(),
        "records.jsonl": "".join(json.dumps({"Text": line}) + "\r\n" for line in lines).encode("utf-8-sig"),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
    expected = xl.Corpus.from_file(tmp_path / "clean.txt", tokenizer)[:].tolist()
    assert all(xl.Corpus.from_file(tmp_path / name, tokenizer)[:].tolist() == expected for name in forms)
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/train.jsonl").write_text("".join(json.dumps({"text": line + "\n"}) + "\n" for line in lines))
    assert xl.Corpus.from_hub(str(tmp_path / "hub"), tokenizer)[:].tolist() == expected

    for module, name, value in (
        (sources, "MAX_PIECE", 16),
        (corpus_module, "FORMAT", -1),
    ):
        monkeypatch.setattr(module, name, value)
    in_pieces = xl.Corpus.from_file(tmp_path / "clean.txt", tokenizer)
    assert in_pieces[:].tolist() == expected and in_pieces[45:160].tolist() == expected[45:160]


def test_a_corpus_is_tokenized_once_and_again_after_an_edit(text, monkeypatch):
    tokenizer = xl.TransfoXLTokenizer.from_text(story(50).splitlines())
    length = len(xl.Corpus.from_file(text, tokenizer))
    with monkeypatch.context() as patch:
        patch.setattr(corpus_module, "_write", None)
        assert len(xl.Corpus.from_file(text, tokenizer)) == length
    text.write_text(text.read_text() + "coal\n")
    assert len(xl.Corpus.from_file(text, tokenizer)) == length + 2


def test_a_larger_corpus_takes_no_more_memory(text, monkeypatch):
    tokenizer, peaks = xl.TransfoXLTokenizer.from_text(story(50).splitlines()), []
    for copies in (6, 60):
        text.write_text(story(1000) * copies)
        tracemalloc.start()
        xl.Corpus.from_file(text, tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_documents_are_verbatim_wherever_they_lie(other_tokenizer, tmp_path):
    files = [tmp_path / "code" / name for name in ("a/deep/z.py", "a/mill.txt", "b")]
    for path in [*files[::-1], tmp_path / "code/.git/HEAD", tmp_path / "code/__pycache__/z.pyc"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(DOCUMENTS[files.index(path)].encode() if path in files else b"\xff")
    rows = datasets.Dataset.from_dict({"id": [7, 8, 9], "body": DOCUMENTS})
    rows.to_json(tmp_path / "rows.jsonl")
    rows.to_parquet(tmp_path / "rows.parquet")
    places = [tmp_path / "code", files, tmp_path / "rows.jsonl", tmp_path / "rows.parquet"]
    corpora = [xl.Corpus.from_file(place, other_tokenizer, "body") for place in places]
    corpora += [xl.Corpus.from_dataset(each, other_tokenizer, "body") for each in (rows, rows.to_iterable_dataset())]
    expected = verbatim(other_tokenizer, DOCUMENTS)
    for corpus in corpora:
        assert corpus[:].tolist() == expected and corpus.fingerprint == xl.Corpus.from_ids(expected).fingerprint
        documents = np.split(corpus[:], np.flatnonzero(corpus.starts_document(slice(None)))[1:])
        assert [other_tokenizer.decode(ids[:-1].tolist()) for ids in documents] == DOCUMENTS
    only_code = xl.Corpus.from_file(tmp_path / "code/**/*.py", other_tokenizer)
    assert only_code[:].tolist() == verbatim(other_tokenizer, DOCUMENTS[:1])


def test_a_long_document_is_cut_without_changing_a_token(other_tokenizer, tmp_path, monkeypatch):
    document = "".join(story(20, seed) + DOCUMENTS[seed % 3] for seed in range(30))
    (tmp_path / "long.txt").write_bytes(document.encode())
    monkeypatch.setattr(sources, "MAX_PIECE", 301)
    assert xl.Corpus.from_file(tmp_path / "long.txt", other_tokenizer)[:].tolist() == verbatim(
        other_tokenizer, [document]
    )


def test_a_table_gives_its_text_column(text, tmp_path):
    lines = [line for line in text.read_text().splitlines() if line]
    tokenizer = xl.TransfoXLTokenizer.from_text(lines)
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("id", "Body"), *enumerate(lines)])
    corpus = xl.Corpus.from_file(tmp_path / "rows.csv", tokenizer, "body")
    assert corpus[:].tolist() == sum(tokenizer.encode_lines(lines), [])
    assert corpus.starts_document(slice(None)).sum() == len(lines)
    with pytest.raises(ValueError, match="--text-column"):
        xl.Corpus.from_file(tmp_path / "rows.csv", tokenizer)


def test_a_hub_corpus_is_read_again_when_its_content_changes(monkeypatch):
    tokenizer = xl.TransfoXLTokenizer(["<eos>", "<unk>", "a", "b"])
    for word, expected in (("a", [2, 0]), ("b", [3, 0])):
        monkeypatch.setattr(
            datasets, "load_dataset", lambda *_, w=word, **__: datasets.Dataset.from_dict({"text": [w]})
        )
        assert xl.Corpus.from_hub("someone/corpus", tokenizer)[:].tolist() == expected


@pytest.mark.parametrize("unit", ["byte", "char"])
@pytest.mark.parametrize("case", ["txl-tf-enwik8", "txl-tf-epsilon"])
def test_the_authors_prepared_files_are_read_as_what_they_spell(case, unit):
    prepared, raw = REFERENCE / case / "test.txt", REFERENCE / case / "test.txt.raw"
    forms = [sources.Source.at(path, "").with_spelling(None, is_expected=True) for path in (prepared, raw)]
    tokenizers = [xl.TransfoXLTokenizer.from_text(source.lines(unit), unit) for source in forms]
    assert tokenizers[0].get_vocab() == tokenizers[1].get_vocab()
    decoded = tokenizers[0].decode(xl.Corpus.from_file(prepared, tokenizers[0], spelled_out=True)[:].tolist())
    assert decoded.strip() == raw.read_text(encoding="utf-8").strip()


def test_ids_come_from_any_container(tmp_path):
    ids = [3, 1, 4, 0, 5, 9, 2, 0, 5]
    np.save(tmp_path / "0.npy", np.array(ids[:5], ">u2"))
    np.save(tmp_path / "1.npy", np.array([ids[5:]]))
    np.save(tmp_path / "padded.npy", np.array([8, 8, *ids], np.int8))
    containers = [ids, np.array(ids, np.uint8), torch.tensor(ids), np.load(tmp_path / "padded.npy", mmap_mode="r")[2:]]
    shards = xl.Corpus.from_file([tmp_path / "0.npy", tmp_path / "1.npy"])
    for corpus in [*map(xl.Corpus.from_ids, containers), shards, pickle.loads(pickle.dumps(shards))]:
        assert corpus[:].tolist() == ids and corpus[3:7].tolist() == ids[3:7] and corpus[:].dtype == np.int64
    assert np.flatnonzero(shards.starts_document(slice(None))).tolist() == [0, 5]
    ended = xl.Corpus.from_ids(ids, end_token_id=0)
    assert np.flatnonzero(ended.starts_document(slice(None))).tolist() == [0, 4, 8]
    assert ended.starts_document(slice(4, 6)).tolist() == [True, False]


@pytest.mark.parametrize(
    "ids, message",
    [([1.0, 2.0], "integers"), ([True], "integers"), (["a"], "integers"), ([1, -100], "-100"), ([], "empty")]
    + [([[1, 2], [3, 4]], "one row"), ([None, 1], "integers")],
)
def test_what_is_not_a_row_of_ids_is_refused(ids, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        xl.Corpus.from_ids(ids)
    np.save(tmp_path / "bad.npy", np.array(ids))
    with pytest.raises(ValueError, match=f"bad.npy.*{message}"):
        xl.Corpus.from_file(tmp_path / "bad.npy")


def test_bad_places_are_named(text, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(99))
    with pytest.raises(ValueError, match="cannot mix"):
        xl.Corpus.from_file(tmp_path)
    (tmp_path / "ids.npy").write_bytes((tmp_path / "ids.npy").read_bytes()[:-8])
    with pytest.raises(ValueError, match="ids.npy is not a whole"):
        xl.Corpus.from_file(tmp_path / "ids.npy")
    with pytest.raises(FileNotFoundError, match="no files"):
        xl.Corpus.from_file(tmp_path / "*.py")
    with pytest.raises(ValueError, match="one split"):
        xl.Corpus.from_dataset(datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), ByT5Tokenizer())


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's count of resident memory")
def test_a_pass_over_an_array_leaves_none_of_it_in_ram(tmp_path):
    def resident_kilobytes():
        return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])

    np.lib.format.open_memmap(tmp_path / "ids.npy", "w+", np.int64, (2**25,))
    before = resident_kilobytes()
    corpus = xl.Corpus.from_file(tmp_path / "ids.npy")
    assert corpus.id_range == (0, 0) and resident_kilobytes() - before < 2**16


@pytest.mark.parametrize("line", ["104 32 200", "C D _ G"])
@pytest.mark.parametrize("unit", ["byte", "char"])
def test_numbers_and_notes_are_text_unless_the_user_says_otherwise(line, unit, tmp_path):
    (tmp_path / "a.txt").write_text(line + "\n")
    tokenizer = xl.TransfoXLTokenizer.from_text([line], unit)
    assert tokenizer.decode(xl.Corpus.from_file(tmp_path / "a.txt", tokenizer)[:].tolist()) == line + "\n"
    (tmp_path / "b.txt").write_text("plain words\n")
    with pytest.raises(ValueError, match="not spelled out"):
        xl.Corpus.from_file(tmp_path / "b.txt", tokenizer, spelled_out=True)


def test_links_bring_in_no_file_twice(tmp_path):
    for name in ("corpus/a.txt", "corpus/inner/b.txt", "beside.txt", "other/c.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    links = {"again": "corpus/inner", "inner/loop": "corpus", "up": ".", "more": "other", "z.txt": "corpus/a.txt"}
    for name, target in links.items():
        (tmp_path / "corpus" / name).symlink_to(tmp_path / target, (tmp_path / target).is_dir())
    for place in ("corpus", "corpus/**/*.txt"):
        assert [file.name for file in sources.files_in(tmp_path / place)] == ["a.txt", "b.txt", "c.txt"]


@pytest.mark.parametrize("content", ['[{"text": "a"}, {"body": "b"}]', '{"text": "a"}\n{"body": "b"}'])
def test_a_json_row_without_the_text_is_refused(content, tmp_path):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(ValueError, match="row 2 has no text"):
        xl.Corpus.from_file(tmp_path / "a.json", ByT5Tokenizer())


def test_the_encoding_decides_the_text_and_its_cache(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9")
    tokenizer = ByT5Tokenizer()
    for encoding, text in (("cp1252", "café"), ("cp1251", "cafй")):
        assert xl.Corpus.from_file(tmp_path / "a.txt", tokenizer, encoding=encoding)[:].tolist() == tokenizer.encode(
            text
        )


def test_half_a_character_is_repaired_as_for_a_task(tmp_path):
    (tmp_path / "cut.jsonl").write_text('{"text": "a\\ud83d"}\n')
    tokenizer = ByT5Tokenizer()
    assert xl.Corpus.from_file(tmp_path / "cut.jsonl", tokenizer)[:].tolist() == tokenizer.encode("a\ufffd")


def test_only_the_presets_of_enwik8_and_text8_look_for_spelled_out_text():
    Path("spelled.txt").write_text("99 111 97 108 32 " * 40)
    Path("raw.txt").write_text("coal " * 40)
    small = {"train_file": "spelled.txt", "mem_len": 8, "max_steps": 1, "per_device_train_batch_size": 2}
    for preset, options in (("enwik8-base", {}), ("tiny", {"tokenizer": "byte", "spelled_out": True})):
        run("train", preset, preset=preset, **small, **options)
        assert xl.evaluate_file(preset, "spelled.txt") == xl.evaluate_file(preset, "raw.txt")
    run("train", tokenizer="byte", **small)
    assert xl.evaluate_file("out", "spelled.txt")["tokens_in_file"] == Path("spelled.txt").stat().st_size + 1
