"""Each reader that we wrote, on seeded damage: one line that names the file, or the right result.

Where a format has no checksum, damage may leave a valid file. The right result is then its own library's.
"""

import io
import os
import pickle
import random
import shutil
from collections import Counter, OrderedDict

import numpy as np
import pytest
import sentencepiece
import torch
from helpers import REFERENCE, cli_error, close, saved_with_tokenizer, story
from safetensors.torch import load_file, save_file
from synthetic_bundle import table, write_bundle
from transformers import AutoModel, AutoTokenizer

import transformers_xl as xl
from transformers_xl.conversion.checkpoint import ConversionError
from transformers_xl.conversion.tensor_bundle import read_bundle
from transformers_xl.conversion.torch_file import read_torch_file
from transformers_xl.modeling.memory.storage import CHECKSUM, FILE_FORMAT
from transformers_xl.tokenization.pickled_vocabulary import read_vocabulary

PREFIX = "model/model.ckpt-0"
EFFORT = 20 if os.environ.get("TRANSFORMERS_XL_THOROUGH") else 1
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1140884800\n"


def mutated(data, draw, span=None):
    """Cut short, or with one byte inserted, dropped or changed, or one bit flipped, within the first `span` bytes."""
    at = draw.randrange(span or len(data))
    changes = [b"", draw.randbytes(1) + data[at : at + 1], bytes([data[at] ^ draw.randrange(1, 256)])]
    changes += [bytes([data[at] ^ 1 << draw.randrange(8)])] * 3
    return draw.choice([data[:at], *(data[:at] + change + data[at + 1 :] for change in changes)])


def results_despite_damage(path, read, count, span=None, name=None):
    """Damage the file `count` times, and yield each result of `read` that is no error."""
    draw, original, refusals = random.Random(0), path.read_bytes(), 0
    for _ in range(count * EFFORT):
        path.write_bytes(mutated(original, draw, span))
        try:
            result = read()
        except ValueError as error:
            assert (path.name if name is None else name) in str(error) and "\n" not in str(error)
            refusals += 1
        else:
            yield result
    assert refusals


def copy_of(file, folder):
    return shutil.copyfile(REFERENCE / file, folder / (REFERENCE / file).name)


def contents(tensors):
    return {name: (tensor.shape, tensor.read().numpy().tobytes()) for name, tensor in tensors.items()}


@pytest.mark.parametrize("suffix", [".data-00000-of-00001", ".index"])
def test_tensorflow_bundles(suffix, tmp_path):
    prefix = shutil.copytree(REFERENCE / "txl-tf-enwik8", tmp_path / "source") / PREFIX
    expected, path = contents(read_bundle(prefix)), prefix.with_name(prefix.name + suffix)
    for result in results_despite_damage(path, lambda: contents(read_bundle(prefix)), 200):
        assert result == expected


def test_index_records_with_right_checksums(tmp_path):
    draw, refusals = random.Random(0), 0
    records = write_bundle(tmp_path / "x", [("a", np.arange(6).reshape(3, 2)), ("b", np.ones(5))])
    expected = contents(read_bundle(tmp_path / "x"))
    for _ in range(1000):
        key = draw.choice(list(records))
        (tmp_path / "x.index").write_bytes(table(records | {key: mutated(records[key], draw)}))
        try:
            assert contents(read_bundle(tmp_path / "x")) == expected
        except ConversionError:
            refusals += 1
    assert refusals > 800


@pytest.mark.parametrize("file", ["txl-hf4/pytorch_model.bin", "txl-nvidia-untied/checkpoint_best.pt"])
def test_pytorch_archives(file, tmp_path):
    path = copy_of(file, tmp_path)
    expected = contents(read_torch_file(path).tensors)
    for result in results_despite_damage(path, lambda: contents(read_torch_file(path).tensors), 100):
        assert result == expected


@pytest.mark.parametrize("file", ["txl-finnish/model.pt", "txl-nvidia-2019/checkpoint_best.pt"])
def test_the_pickle_of_an_older_pytorch_file(file, tmp_path):
    """That format has no checksum, so the numbers after the pickle cannot be checked."""
    path = copy_of(file, tmp_path)

    def weights():
        xl.convert(path, tmp_path / "new", overwrite=True)
        return {name: tensor.clone() for name, tensor in load_file(tmp_path / "new/model.safetensors").items()}

    expected, data = weights(), path.read_bytes()
    for result in results_despite_damage(path, weights, 60, span=data.rindex(b"\x80\x02]q\x00("), name=""):
        close(result, expected, 0)


def test_each_flipped_bit_of_a_shape_or_stride_is_refused(tmp_path):
    path, numbers = tmp_path / "model.pt", b"K\x00K\x04K\x06\x86q"  # The offset and the shape. The strides follow.
    torch.save({"w": torch.arange(24.0).view(4, 6)}, path, _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    assert read_torch_file(path).tensors["w"].read()[1, 0] == 6
    for at in (1, 5, 10, 12):
        at += data.index(numbers)
        for bit in range(8):
            path.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
            with pytest.raises(ConversionError, match="model.pt is corrupt"):
                read_torch_file(path)


class PlainUnpickler(pickle.Unpickler):
    """Python's own reader, with an empty class for each name that is not a dictionary."""

    def find_class(self, module, name):
        known = {"OrderedDict": OrderedDict, "Counter": Counter}
        inert = {"__init__": lambda *_: None, "__setstate__": lambda self, state: setattr(self, "state", state)}
        return known.get(name) or type(name, (), inert)


@pytest.mark.parametrize("file", ["txl-tf-wt103/data/cache.pkl", "txl-chinese/data/cache.pkl", "txl-hf4/vocab.pkl"])
def test_pickled_vocabularies(file, tmp_path):
    path = copy_of(file, tmp_path)
    expected = read_vocabulary(path).symbols
    for result in results_despite_damage(path, lambda: read_vocabulary(path).symbols, 200):
        if result != expected:  # A letter of a word has changed.
            root = PlainUnpickler(io.BytesIO(path.read_bytes()), errors="ignore").load()
            symbols = (root if isinstance(root, dict) else root.state["vocab"].state)["idx2sym"]
            assert [
                index
                for index, word in enumerate(result)
                if word.isascii() and "\\" not in word and word != symbols[index]
            ] == []
            assert len(result) == len(expected) and sum(map(str.__ne__, result, expected)) == 1


@pytest.mark.parametrize("part", ["pieces", "character map"])
def test_sentence_piece_models(part, tmp_path):
    path = copy_of("spiece.model", tmp_path)
    texts = [*story(8).splitlines(), "The Mill", " ".join(map(chr, range(0x2460, 0x2474))), "東京 ½ ™"]
    span = path.read_bytes().index(b"nmt_nfkc") if part == "pieces" else None

    def ids():
        tokenizer = xl.XLNetTokenizer(path, keep_accents=True)
        tokenizer("".join(map(chr, range(0xA0, 0x3400, 5))))  # A wrong offset in the map would make Rust panic.
        return tokenizer(texts, add_special_tokens=False)["input_ids"]

    for result in results_despite_damage(path, ids, 40, span):
        assert result == sentencepiece.SentencePieceProcessor(str(path)).encode(texts)


@pytest.mark.parametrize("has_checksum", [True, False], ids=["today", "earlier releases"])
def test_saved_mems(has_checksum, tmp_path):
    path, mask = tmp_path / "mems.safetensors", torch.tensor([[False, True, True], [True, True, True]])
    mems = xl.Memory(list(torch.randn(3, 3, 2, 2) * mask.T[..., None]), attention_mask=mask)
    mems.save(path)
    if not has_checksum:  # Then only the header can be checked.
        save_file(
            {name: tensor.clone() for name, tensor in load_file(path).items() if name != CHECKSUM}, path, FILE_FORMAT
        )
    header = None if has_checksum else 8 + int.from_bytes(path.read_bytes()[:8], "little")
    for result in results_despite_damage(path, lambda: xl.Memory.load(path), 2000, header):
        close(list(result), list(mems), 0)
        assert torch.equal(result.attention_mask, mask)


@pytest.mark.parametrize(
    "case, file, span",
    [
        ("txl-tf-base", PREFIX + ".index", None),
        ("txl-tf-base", "data/cache.pkl", None),
        ("txl-pt", "model.pt", 20_000),
        ("txl-pt", "cache.pt", None),
        ("txl-nvidia-bpe", "checkpoint_best.pt", None),
        ("wt103", "pytorch_model.bin", 9000),
        ("wt103", "vocab.pkl", None),
        ("xlnet-tf-regression", "spiece.model", 3000),
    ],
)
def test_a_damaged_source_converts_whole_or_leaves_nothing(case, file, span, replicas, tmp_path):
    original = replicas / "transfo-xl/transfo-xl-wt103" if case == "wt103" else REFERENCE / case
    source, dest = shutil.copytree(original, tmp_path / "source"), tmp_path / "dest"
    if case.startswith("xlnet"):
        shutil.copy(REFERENCE / "spiece.model", source)
    for _ in results_despite_damage(source / file, lambda: xl.convert(source, dest), 12, span, name=""):
        assert not any(AutoModel.from_pretrained(dest, output_loading_info=True)[1]["missing_keys"])
        assert AutoTokenizer.from_pretrained(dest)("the")["input_ids"]
        shutil.rmtree(dest)
    assert list(tmp_path.iterdir()) == [source]


DOWNLOADS = {
    "a git-lfs pointer": lambda data: LFS_POINTER,
    "half": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DOWNLOADS)
@pytest.mark.parametrize(
    "case, file",
    [
        ("txl-tf-base", PREFIX + ".data-00000-of-00001"),
        ("txl-tf-base", PREFIX + ".index"),
        ("txl-tf-base", "data/cache.pkl"),
        ("txl-pt", "model.pt"),
        ("txl-hf4", "pytorch_model.bin"),
        ("txl-hf4", "vocab.pkl"),
        ("txl-hf4", "tokenizer_config.json"),
        ("txl-hf4-classifier", "model.safetensors"),
        ("txl-hf4-classifier", "config.json"),
        ("xlnet-tf-regression", "xlnet_config.json"),
    ],
)
def test_convert_names_a_file_that_is_not_all_there(case, file, damage, tmp_path, capsys):
    path = shutil.copytree(REFERENCE / case, tmp_path / "source") / file
    path.write_bytes(DOWNLOADS[damage](path.read_bytes()))
    message = cli_error(capsys, "convert", tmp_path / "source", tmp_path / "new")
    assert path.name in message and ("git-lfs" in message) == ("git-lfs" in damage)


@pytest.mark.parametrize("damage", DOWNLOADS)
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "tokenizer.json", "config.json"])
@pytest.mark.parametrize("cls", [xl.XLNetLMHeadModel, xl.TransfoXLLMHeadModel])
def test_a_job_names_a_file_that_is_not_all_there(cls, file, damage, tmp_path, capsys):
    saved_with_tokenizer(cls, tmp_path)
    if file == "pytorch_model.bin":
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / file)
        (tmp_path / "model.safetensors").unlink()
    (tmp_path / file).write_bytes(DOWNLOADS[damage]((tmp_path / file).read_bytes()))
    message = cli_error(capsys, "score", "--model", tmp_path, "--text", "the miller")
    assert file in message and ("git-lfs" in message) == ("git-lfs" in damage)
