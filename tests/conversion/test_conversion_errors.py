"""Damaged and hostile files get a clear error, and the destination is never half-written."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest
from helpers import REFERENCE, cli_error
from synthetic_bundle import entry, field, table, write_bundle

import transformers_xl as xl
from transformers_xl.conversion import converter
from transformers_xl.conversion.tensor_bundle import read_bundle
from transformers_xl.tokenization.inert_pickle import PickleError
from transformers_xl.tokenization.pickled_vocabulary import read_vocabulary

PREFIX = "model/model.ckpt-0"
SHARD = PREFIX + ".data-00000-of-00001"


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(REFERENCE / "txl-tf-wt103", tmp_path / "source")


def refused(source, message, **options):
    before = sorted(source.parent.iterdir())
    with pytest.raises(ValueError, match=message):
        xl.convert(source, source.parent / "dest", **options)
    assert sorted(source.parent.iterdir()) == before


@pytest.mark.parametrize(
    "file, change, message",
    [
        (SHARD, lambda data: data[:-9], "truncated"),
        (SHARD, lambda data: data[:5000] + b"?" + data[5001:], "checksum"),
        (SHARD, lambda data: data[:-1] + b"?", "checksum"),
        (SHARD, None, "shard .* is missing"),
        (PREFIX + ".index", None, "index .* is missing"),
        (PREFIX + ".index", lambda data: data[:900], "truncated or corrupt"),
        ("data/cache.pkl", lambda data: data[:900], "cache.pkl.* truncated"),
        ("data/cache.pkl", lambda data: (REFERENCE / "txl-tf-lm1b/data/cache.pkl").read_bytes(), "143 tokens.*153"),
        ("data/cache.pkl", lambda data: b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"), "past its end"),
    ],
)
def test_damaged_files(source, file, change, message):
    if change:
        (source / file).write_bytes(change((source / file).read_bytes()))
    else:
        (source / file).unlink()
    refused(source, message)


@pytest.mark.parametrize(
    "records, options, message",
    [
        ({}, {"compression": 1}, "Snappy"),
        ({b"": field(1, 1) + field(2, 1)}, {}, "big-endian"),
        ({b"": field(1, 10**9)}, {}, "limit"),
        ({b"x": entry([2], 0, 0, 8, 0) + field(7, b"")}, {}, "partitioned"),
        ({b"x": entry([2], 0, 0, 8, 0, dtype=7)}, {}, "string"),
        ({b"x": entry([2**20, 2**20], 0, 0, 2**42, 0)}, {}, "limit"),
        ({b"x": entry([2**62, 0], 0, 0, 0, 0)}, {}, "limit"),
        ({b"_CHECKPOINTABLE_OBJECT_GRAPH": entry([], 0, 0, 0, 0, dtype=7)}, {}, "TensorFlow 2"),
    ],
)
def test_unsupported_features_are_named(source, records, options, message):
    (source / f"{PREFIX}.index").write_bytes(table({b"": field(1, 1), **records}, **options))
    refused(source, message)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"transformer/extra": np.ones(2)}, "unexpected tensors.*transformer/extra"),
        ({"transformer/layer_1/ff/layer_2/bias": None}, "lacks.*layer_1/ff/layer_2/bias"),
        ({"transformer/layer_1/ff/layer_2/bias": np.ones(2)}, r"shape \[2\], not \[48\]"),
    ],
)
def test_every_tensor_is_accounted_for(source, changes, message):
    tensors = {name: tensor.read().numpy() for name, tensor in read_bundle(source / PREFIX).items()} | changes
    shutil.rmtree(source / "model")
    write_bundle(source / PREFIX, ((name, array) for name, array in tensors.items() if array is not None))
    refused(source, message)


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("name", ["cache.pkl", "model.pt", "vocab.pkl"])
def test_a_pickle_is_never_run(name, protocol, source):
    marker = source / "ran"

    class Touch:
        def __reduce__(self):
            return open, (str(marker), "w")

    (source / name).write_bytes(pickle.dumps({"idx2sym": Touch()}, protocol))
    if name == "vocab.pkl":
        with pytest.raises(ValueError, match="open.*Nothing was run"):
            xl.TransfoXLTokenizer.from_pretrained(source)
    else:
        with pytest.raises(ValueError, match="open.*Nothing was run"):
            xl.convert(source / name if name == "model.pt" else source, source / "dest", vocab=source / name)
    assert not marker.exists()


def test_a_key_that_takes_forever_to_hash_is_refused(tmp_path):
    (tmp_path / "cache.pkl").write_bytes(b"\x80\x02})" + b"2\x86" * 200 + b"Ns.")
    with pytest.raises(PickleError, match="dictionary key"):
        read_vocabulary(tmp_path / "cache.pkl")


@pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../outside", "..\\outside", "C:/outside"])
def test_a_zip_path_stays_in_its_folder(name, tmp_path):
    with zipfile.ZipFile(tmp_path / "release.zip", "w") as archive:
        archive.writestr(name, "x")
    refused(tmp_path / "release.zip", "leaves its folder")


def test_a_zip_that_declares_too_much_or_is_cut(tmp_path):
    with zipfile.ZipFile(tmp_path / "release.zip", "w") as archive:
        archive.writestr("model.ckpt.index", "x")
        archive.infolist()[0].file_size = 2**31 - 1
    refused(tmp_path / "release.zip", "limit")
    (tmp_path / "release.zip").write_bytes((tmp_path / "release.zip").read_bytes()[:50])
    refused(tmp_path / "release.zip", "truncated or corrupt")


def test_the_destination_is_replaced_only_on_request_and_only_whole(source, tmp_path, capsys, monkeypatch):
    dest = tmp_path / "dest"
    xl.convert(source, dest)
    (dest / "notes.txt").write_text("mine")
    before = {file.name: file.read_bytes() for file in dest.iterdir()}
    assert "--overwrite" in cli_error(capsys, "convert", source, dest)
    assert "holds the source" in cli_error(capsys, "convert", source, tmp_path, "--overwrite")
    with monkeypatch.context() as patch:
        patch.setattr(converter, "model_card", lambda *_, **__: (_ for _ in ()).throw(OSError("No space left")))
        assert "No space left" in cli_error(capsys, "convert", source, dest, "--overwrite", "--mem-len", 3)
    assert {file.name: file.read_bytes() for file in dest.iterdir()} == before
    xl.convert(REFERENCE / "txl-hf4-classifier", dest, overwrite=True)
    assert (dest / "notes.txt").exists() and not (dest / "tokenizer.json").exists()
