"""`convert` reads what the files tell, and stops where they leave two readings."""

import random
import shutil
import zipfile

import pytest
from helpers import REFERENCE, cli_error, run_cli, tiny
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoConfig, AutoTokenizer

import transformers_xl as xl
from transformers_xl.tokenization.pickled_vocabulary import read_vocabulary

WORDS = read_vocabulary(REFERENCE / "txl-finnish/cache.pt").symbols


def zipped(folder, separator="/"):
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w") as archive:
        for path in sorted(folder.rglob("*")):
            member = zipfile.ZipInfo()
            member.filename = separator.join(path.relative_to(folder.parent).parts) + separator * path.is_dir()
            archive.writestr(member, b"" if path.is_dir() else path.read_bytes())
    return folder.with_suffix(".zip")


@pytest.fixture
def project(tmp_path):
    """The released model, and a fine-tuning run that has none of its side files."""
    shutil.copytree(REFERENCE / "xlnet-tf-pretrain", tmp_path / "work/xlnet_cased")
    for side_file in ("spiece.model", "xlnet-tf-classifier/xlnet_config.json"):
        shutil.copy(REFERENCE / side_file, tmp_path / "work/xlnet_cased")
    shutil.copytree(
        REFERENCE / "xlnet-tf-classifier",
        tmp_path / "work/exp/mnli",
        ignore=shutil.ignore_patterns("*.json", "*.model"),
    )
    return tmp_path / "work"


@pytest.mark.parametrize("separator", [None, "/", "\\"])
def test_of_several_checkpoints_one_must_be_named(separator, project, tmp_path, capsys):
    source, inner = (zipped(project, separator), "work/") if separator else (project, "")
    message = cli_error(capsys, "convert", source, tmp_path / "new")
    names = [f"{inner}xlnet_cased/xlnet_model.ckpt", f"{inner}exp/mnli/model.ckpt-1200"]
    assert all(name in message for name in names) and "--checkpoint" in message and ".unpacked" not in message
    for choice in (names[1], f"{inner}exp/mnli", f"{inner}exp\\mnli"):
        report = run_cli(capsys, "convert", source, tmp_path / "new", "--checkpoint", choice, "--overwrite")
        assert report["architecture"] == "XLNetForSequenceClassification"
        assert report["checkpoint"] == str(source / names[1])
        assert report["vocabulary"] == str(source / inner / "xlnet_cased/spiece.model")
        assert report["config_file"] == str(source / inner / "xlnet_cased/xlnet_config.json")
    assert names[0] in cli_error(capsys, "convert", source, tmp_path / "other", "--checkpoint", "exp/rte")


def test_nvidias_best_and_last_checkpoints_are_two(tmp_path):
    source = shutil.copytree(REFERENCE / "txl-nvidia-untied", tmp_path / "run")
    shutil.copy(source / "checkpoint_best.pt", source / "checkpoint_last.pt")
    with pytest.raises(ValueError, match="checkpoint_best.pt, checkpoint_last.pt.*--checkpoint"):
        xl.convert(source, tmp_path / "new")


def test_of_two_vocabularies_one_must_be_named(project, tmp_path):
    (project / "other").mkdir()
    (project / "other/spiece.model").write_bytes(b"another")
    with pytest.raises(ValueError, match="Several files.*--vocab"):
        xl.convert(zipped(project), tmp_path / "new", checkpoint="work/exp/mnli")
    report = xl.convert(zipped(project), tmp_path / "new", checkpoint="work/exp", vocab="work/xlnet_cased/spiece.model")
    assert report["tokenizer"] == "XLNetTokenizer"


def test_a_zip_from_windows_has_its_side_files(tmp_path):
    source = shutil.copytree(REFERENCE / "xlnet-tf-regression", tmp_path / "release")
    shutil.copy(REFERENCE / "spiece.model", source)
    assert xl.convert(zipped(source, "\\"), tmp_path / "new")["tokenizer"] == "XLNetTokenizer"
    assert AutoConfig.from_pretrained(tmp_path / "new").ff_activation == "relu"


@pytest.mark.parametrize("name", ["vocab.pkl", "vocab.bin"])
def test_the_named_vocabulary_is_read_and_not_its_neighbour(name, tmp_path):
    source = shutil.copytree(REFERENCE / "txl-hf4", tmp_path / "old")
    symbols = read_vocabulary(source / name).symbols
    xl.TransfoXLTokenizer(symbols[::-1]).save_pretrained(source)
    assert xl.convert(source, tmp_path / "new", vocab=source / name)["vocabulary"] == str(source / name)
    assert AutoTokenizer.from_pretrained(tmp_path / "new").idx2sym == symbols


def xlnet_with_pieces(folder, respell):
    """The reference XLNet, whose vocabulary has its ordinary pieces replaced by `respell(index)`."""
    shutil.copytree(REFERENCE / "xlnet-tf-pretrain", folder)
    proto = ModelProto.FromString((REFERENCE / "spiece.model").read_bytes())
    for index, piece in enumerate(piece for piece in proto.pieces if piece.type == piece.NORMAL):
        piece.piece = respell(index)
    (folder / "spiece.model").write_bytes(proto.SerializeToString())
    return folder


def lower_case_piece(index):
    return ["▁the", "▁mill", "▁"][index] if index < 3 else "x" * index


def test_the_letter_case_is_read_from_the_pieces(tmp_path):
    report = xl.convert(xlnet_with_pieces(tmp_path / "old", lower_case_piece), tmp_path / "new")
    assert report["read"]["lower_case"] is True
    assert AutoTokenizer.from_pretrained(tmp_path / "new").tokenize("The Mill") == ["▁the", "▁mill"]
    xl.convert(tmp_path / "old", tmp_path / "cased", lower_case=False)
    assert not AutoTokenizer.from_pretrained(tmp_path / "cased").do_lower_case


@pytest.mark.parametrize(
    "respell, without, flag, options",
    [
        (lambda index: "x" * index or "TM", None, "--lower-case", {"lower_case": True}),
        (lambda index: "ガ" * (index + 1), None, "--keep-accents", {"keep_accents": True}),
        (lambda index: chr(0x4E00 + index), "xlnet_config.json", "--ff-activation", {"ff_activation": "relu"}),
    ],
)
def test_what_the_pieces_leave_open_is_asked_for(respell, without, flag, options, tmp_path):
    source = xlnet_with_pieces(tmp_path / "old", respell)
    if without:
        (source / without).unlink()
    with pytest.raises(ValueError, match=flag):
        xl.convert(source, tmp_path / "new")
    assert not xl.convert(source, tmp_path / "new", **options)["assumed"].keys() & options.keys()


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(WORDS),
        "\ufeff" + "\r\n".join(WORDS) + "\r\n\r\n",
        "".join(f"{word} {900 - index}\n" for index, word in enumerate(WORDS)),
        "".join(f"{word} {len(WORDS) - index}\n" for index, word in enumerate(WORDS)),
        "".join(f"{word}\t-{index}.5\n" for index, word in enumerate(WORDS)),
        "".join(sorted(f"{word} {index}\n" for index, word in enumerate(WORDS))),
        "".join(sorted(f"{word}\t{index + 1}\n" for index, word in enumerate(WORDS))),
    ],
    ids=["bare", "windows", "counts", "counts down to 1", "scores", "ids", "ids from 1"],
)
def test_a_list_of_words_as_people_save_it(content, tmp_path):
    (tmp_path / "words.txt").write_bytes(content.encode())
    xl.convert(REFERENCE / "txl-finnish", tmp_path / "new", vocab=tmp_path / "words.txt")
    assert AutoTokenizer.from_pretrained(tmp_path / "new").idx2sym == WORDS


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        ("\n".join(WORDS).encode("utf-16"), "UTF-8"),
        ("\n".join(WORDS[1:]).encode(), "25 tokens, the model 26"),
        ("".join(f"{word},{index}\n" for index, word in enumerate(WORDS)).encode(), "is a table"),
        ("".join(f"{index}\t{word}\n" for index, word in enumerate(WORDS)).encode(), "is a table"),
    ],
    ids=["empty", "utf-16", "short", "csv", "numbered"],
)
def test_what_is_no_list_of_its_words_is_named(content, message, tmp_path):
    (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"words.txt.*{message}"):
        xl.convert(REFERENCE / "txl-finnish", tmp_path / "new", vocab=tmp_path / "words.txt")


def converted_with(symbols, folder, **options):
    tiny(xl.TransfoXLLMHeadModel, vocab_size=len(symbols), cutoffs=[]).save_pretrained(folder / "old")
    (folder / "words.txt").write_text("\n".join(symbols), encoding="utf-8")
    xl.convert(folder / "old", folder / "new", vocab=folder / "words.txt", overwrite=True, **options)
    return AutoTokenizer.from_pretrained(folder / "new")


@pytest.mark.parametrize(
    "symbols, flag, options, line, ids",
    [
        (["104", "105", "32"], "--unit", {"unit": "byte"}, "hi ", [0, 1, 2]),
        (["104", "105", "32"], "--unit", {"unit": "word"}, "32 104", [2, 0]),
        (["<s>", "</s>", "talo"], "--eos-token", {"bos_token": "<s>", "eos_token": "</s>"}, "talo", [0, 2, 1]),
        (["<s>", "</s>", "talo"], "--eos-token", {"eos_token": "none"}, "talo", [2]),
        (["<eos>", "<S>", "talo"], "--eos-token", {"eos_token": "<eos>"}, "talo", [2, 0]),
        (["N", *("x" * n for n in range(1, 99))], "--lower-case", {"lower_case": True}, "XX", [2]),
    ],
)
def test_what_a_list_leaves_open_is_asked_for(symbols, flag, options, line, ids, tmp_path):
    with pytest.raises(ValueError, match=flag):
        converted_with(symbols, tmp_path)
    assert converted_with(symbols, tmp_path, **options).encode_lines([line]) == [ids]


@pytest.mark.parametrize("plain_words", [0, 900])
@pytest.mark.parametrize("capitals", ["", "AB"])
def test_a_word_of_the_vocabulary_is_never_split(plain_words, capitals, tmp_path):
    draw = random.Random(0)
    odd = {"".join(draw.choices(f"{capitals}ab1ä東京ガी+@#▁.,'’-“", k=draw.randint(1, 4))) for _ in range(200)}
    symbols = ["<unk>", *sorted(odd), *(f"w{index}" for index in range(plain_words))]
    tokenizer = converted_with(symbols, tmp_path, lower_case=not capitals)
    ids = draw.choices(range(len(symbols)), k=5000)
    assert tokenizer.convert_ids_to_tokens(tokenizer(" ".join(symbols[index] for index in ids))["input_ids"]) == [
        symbols[index] for index in ids
    ]
