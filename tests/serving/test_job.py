"""From training through `export` to the README's code, which runs in a Python that cannot import torch.

`TRANSFORMERS_XL_SERVING_PYTHON` may name the Python of an environment that has only what the README installs.
"""

import json
import os
import re
import runpy
import subprocess
import sys

import onnxruntime
import pytest
import torch
import transformers as hf
from helpers import ROOT, cli_error, run_cli, saved_with_tokenizer, shared, story, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformers_xl as xl
from transformers_xl.serving import job

BLOCK = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'transformers_xl', 'sentencepiece']))\n"
CALLS = """
for method, arguments in json.load(sys.stdin):
    print(json.dumps(getattr(predictor, method)(**arguments)))
"""
LINES = [line for line in story(40).splitlines() if line]
TEXTS = [*LINES[:3], "flour", "Café  “U.S.”, 水車 and\tthe miller's wheel!", " ".join(LINES[:4]), " ".join(LINES)]
TRAINING = {"max_steps": 3, "learning_rate": 1e-3, "per_device_train_batch_size": 4, "max_length": 32}


def served(folder, calls):
    """The results of `(method, arguments)` calls, after the README's own."""
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(encoding="utf-8"), re.S)
    command = [os.environ.get("TRANSFORMERS_XL_SERVING_PYTHON", sys.executable), "-c", BLOCK + code + CALLS]
    finished = subprocess.run(command, input=json.dumps(calls), cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert len(lines := finished.stdout.splitlines()) > len(calls)
    return list(map(json.loads, lines[-len(calls) :]))


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, abs=2e-4, rel=1e-4) if isinstance(value, float) else value


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tagged(line):
    tags = {"miller": "B-PER", "her": "B-PER", "daughter": "I-PER", "bridge": "B-LOC"}
    return {"tokens": line.split(), "tags": [tags.get(word, "O") for word in line.split()]}


def asked(index, line):
    answers = {"text": [line.split()[1]], "answer_start": [line.index(line.split()[1])]}
    answers = answers if index % 3 else {"text": [], "answer_start": []}
    return {"id": str(index), "question": "who sold it", "context": line, "answers": answers}


SINGLE = [{"text": text} for text in TEXTS]
PAIRS = [{"text": text, "text_pair": pair} for text in TEXTS[2:] for pair in (TEXTS[0], TEXTS[-1][9:], " ")]
QUESTIONS = [{"question": question, "context": text} for text in TEXTS for question in (" who sold it ", TEXTS[-2])]
CHOICES = [{"text": text, "question": q, "options": ["coal", "a book"]} for text in TEXTS for q in ("a __ b", "a_b")]
TASKS = {  # The training rows, and the inputs to predict for.
    "classification": ([{"text": line, "label": f"'{len(line) % 3}`"} for line in LINES], SINGLE),
    "pairs": ([{"text": line, "text_pair": line[4:], "label": len(line) % 3} for line in LINES], PAIRS),
    "multi-label": ([{"text": line, "labels": line.split()[1:3]} for line in LINES], SINGLE),
    "regression": ([{"text": line, "label": 1900.0 + len(line)} for line in LINES], SINGLE),
    "token-classification": (list(map(tagged, LINES)), [*SINGLE, {"text": "a " + "wheel" * 40 + " \u200b b"}]),
    "squad_v2": ([asked(*numbered) for numbered in enumerate(LINES)], QUESTIONS),
    "squad": ([asked(1, line) | {"id": str(index)} for index, line in enumerate(LINES)], QUESTIONS),
    "multiple-choice": ([row | {"label": "AB"[index % 2]} for index, row in enumerate(CHOICES)], CHOICES),
}
XLNET, TRANSFO_XL, LONG = xl.XLNetLMHeadModel, xl.TransfoXLLMHeadModel, {"long_documents": True}


def saved_base(cls, folder):
    if cls in (XLNET, TRANSFO_XL):
        return saved_with_tokenizer(cls, folder, n_layer=2)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(story(40).split()))]
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "hidden_dim": 16, "num_attention_heads": 2}
    cls(cls.config_class(vocab_size=len(words), num_hidden_layers=1, initializer_range=0.3, **sizes)).save_pretrained(
        folder
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "cls, task, options",
    [
        (XLNET, "classification", {}),
        (XLNET, "pairs", {}),
        (XLNET, "pairs", LONG),
        (XLNET, "multi-label", LONG),
        (XLNET, "regression", {"lora": True}),
        (XLNET, "token-classification", {}),
        (XLNET, "squad_v2", {"qa_head": "beam"}),
        (XLNET, "squad", {"qa_head": "simple", "doc_stride": 3}),
        (XLNET, "multiple-choice", {}),
        (hf.BertModel, "classification", LONG),
        (hf.DistilBertModel, "multi-label", LONG),
        (TRANSFO_XL, "pairs", {}),
        (TRANSFO_XL, "regression", LONG),
        (TRANSFO_XL, "token-classification", {}),
    ],
)
def test_the_snippet_gives_the_answers_of_predict(cls, task, options, tmp_path, capsys):
    (rows, inputs), tuned, folder = TASKS[task], tmp_path / "tuned", tmp_path / "served"
    base, train_file = saved_base(cls, tmp_path / "base"), write_rows(tmp_path / "a.jsonl", rows)
    if task == "pairs":
        task, options = "classification", options | {"text_pair_column": "text_pair"}
    xl.finetune(model=base, task=task, train_file=train_file, output_dir=tuned, **TRAINING, **options)
    report = run_cli(capsys, "export", "--model", tuned, "--output-dir", folder)
    assert {"model.onnx", "config.json", "tokenizer.json", "README.md"} <= set(report["files"])
    assert report["files"] == sorted(path.name for path in folder.iterdir())
    names = [one.name for one in onnxruntime.InferenceSession(folder / "model.onnx").get_inputs()]
    assert names == report["inputs"] and ("mems" in names) == (
        cls in (XLNET, TRANSFO_XL) and "long_documents" in options
    )
    for path in folder.iterdir():
        assert not any(os.fsencode(local) in path.read_bytes() for local in (tmp_path, ROOT, sys.prefix)), path

    all_scores = task not in ("regression", "squad", "squad_v2")
    columns = {name: [row[name] for row in inputs] for name in inputs[0]}
    *actual, together = served(folder, [*(("predict", row) for row in inputs), ("predict", columns)])
    assert together == actual
    for row, answer in zip(inputs, actual, strict=True):
        (expected,) = xl.predict(tuned, write_rows(tmp_path / "b.jsonl", [row]), all_scores=all_scores)["predictions"]
        assert answer == roughly({name: expected[name] for name in expected.keys() - row.keys() - {"id"}}), row


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, preset, overrides",
    [
        ("train", "transfo-xl-tiny", "mem_len=8,same_length=true"),
        ("train", "transfo-xl-tiny", "mem_len=0,tgt_len=6"),
        ("train", "transfo-xl-tiny", 'evaluation={"mem_len":12}'),
        ("pretrain", "xlnet-tiny", "mem_len=8"),
        ("pretrain", "xlnet-tiny", "mem_len=none"),
    ],
)
def test_language_models_generate_and_score_as_the_commands_do(command, preset, overrides, tmp_path, capsys):
    model, folder = tmp_path / "model", tmp_path / "served"
    (tmp_path / "text.txt").write_text(story(600))
    sizes = "n_layer=2,d_model=24,n_head=2,d_head=12,d_inner=32"
    data = "--train-file", tmp_path / "text.txt", "--per-device-train-batch-size", 2, "--max-steps", 3
    run_cli(capsys, command, "--preset", preset, "--config-overrides", sizes, *data, "--output-dir", model)
    trained, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    for name, value in (pair.split("=") for pair in overrides.split(",")):
        setattr(trained.config, name, json.loads(value.replace("none", "null")))
    with torch.no_grad():  # After three steps, the context would hardly matter.
        for weight in trained.parameters():
            weight += 0.2 * torch.randn_like(weight)
    trained.save_pretrained(model)
    assert "mems" in run_cli(capsys, "export", "--model", model, "--output-dir", folder)["inputs"]

    texts, prompts = ["flour", LINES[0], " ".join(LINES * 4)], ["the", " ".join(LINES[:3])]
    actual = served(
        folder, [("score", {"text": text}) for text in texts] + [("generate", {"prompt": p}) for p in prompts]
    )
    for answer, expected in zip(actual, xl.score(trained, tokenizer, texts), strict=False):
        assert answer == roughly({name: getattr(expected, name) for name in answer})
    assert actual[2]["tokens"] > 512
    with pytest.raises(ValueError, match="does not know"):
        runpy.run_path(str(folder / "predictor.py"))["Predictor"](folder).score("الطاحونة على النهر")
    for answer, prompt in zip(actual[3:], prompts, strict=True):
        ids = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids
        expected = trained.generate(ids, max_new_tokens=20, do_sample=False, eos_token_id=None)
        assert answer["ids"] == expected[0, ids.shape[1] :].tolist()
        options = "--prompt", prompt, "--temperature", 0, "--max-new-tokens", 20
        assert answer["text"] == run_cli(capsys, "generate", "--model", model, *options)["text"]


@pytest.mark.slow
@pytest.mark.parametrize("cls", [TRANSFO_XL, XLNET])
def test_a_model_without_a_tokenizer_is_served_on_ids(cls, tmp_path, capsys):
    model, folder, rows = tmp_path / "model", tmp_path / "served", [[7], [7, 14, 21], list(range(61)) * 9]
    tiny(cls, n_layer=1).save_pretrained(model)
    folder.mkdir()
    (folder / "tokenizer.json").write_text("From an earlier export.")
    run_cli(capsys, "export", "--model", model, "--output-dir", folder, "--overwrite")
    assert not list(folder.glob("tokenizer*"))
    prompts = [("generate", {"prompt": prompt}) for prompt in ([7, 14, 21], "7,14, 21")]
    *scores, first, second = served(folder, [("score", {"text": row}) for row in rows] + prompts)
    for answer, expected in zip(scores, xl.score(cls.from_pretrained(model), None, rows), strict=True):
        assert answer == roughly({name: getattr(expected, name) for name in answer})
    options = "--prompt", "7 14 21", "--temperature", 0, "--max-new-tokens", 20
    expected = run_cli(capsys, "generate", "--model", model, *options)["text"]
    assert first == second and first["text"] == expected == " ".join(map(str, [7, 14, 21, *first["ids"]]))
    with pytest.raises(ValueError, match="knows only 0 to 60"):
        runpy.run_path(str(folder / "predictor.py"))["Predictor"](folder).generate([7, 61])


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model = tmp_path_factory.mktemp("classifier")
    saved_with_tokenizer(xl.XLNetForSequenceClassification, model, n_layer=1)
    xl.export_model(model, model / "onnx", max_length=16)
    return model


@pytest.mark.slow
def test_a_wrong_graph_is_noticed_and_the_earlier_export_stays(classifier, monkeypatch, capsys):
    def files():
        return {path.name: path.read_bytes() for path in (classifier / "onnx").iterdir()}

    before, trace = files(), job.trace
    line = "export", "--model", classifier, "--output-dir", classifier / "onnx", "--max-length", 16
    assert "Pass --overwrite" in cli_error(capsys, *line)
    other = tiny(
        xl.XLNetForSequenceClassification,
        n_layer=1,
        vocab_size=AutoTokenizer.from_pretrained(classifier).vocab_size,
        clamp_len=6,
    )
    monkeypatch.setattr(job, "trace", lambda model, *arguments: trace(other, *arguments))
    assert "differs from PyTorch" in cli_error(capsys, *line, "--overwrite")
    assert files() == before


def test_an_empty_text_is_refused(classifier):
    predictor = runpy.run_path(str(classifier / "onnx/predictor.py"))["Predictor"](classifier / "onnx")
    with pytest.raises(ValueError, match="empty"):
        predictor.predict(" ")


def test_a_list_of_texts_keeps_its_empty_rows(classifier):
    predictor = runpy.run_path(str(classifier / "onnx/predictor.py"))["Predictor"](classifier / "onnx")
    first, blank = predictor.predict([LINES[0], " "])
    assert first == predictor.predict(LINES[0]) and blank["label"] is None and predictor.predict([]) == []
    with pytest.raises(ValueError, match="a list for every argument"):
        predictor.predict(LINES[:2], "ab")


@pytest.mark.slow
def test_the_predictor_has_the_ids_of_training(tmp_path):
    tokenizer = xl.XLNetTokenizer(shared("xlnet-spiece/spiece.model"))
    tiny(xl.XLNetForSequenceClassification, n_layer=1, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    xl.export_model(tmp_path, tmp_path / "onnx", max_length=16)
    predictor = runpy.run_path(str(tmp_path / "onnx/predictor.py"))["Predictor"](tmp_path / "onnx")
    articles = json.loads(shared("squad/dev-v1.1.json").read_bytes())["data"]
    texts = ["11,634 tonnes in 1806, they say", *(own["context"] for one in articles for own in one["paragraphs"])]
    assert [own.ids for own in predictor.tokenize(texts)] == tokenizer(texts).input_ids


def test_a_text_in_an_unknown_language_is_marked(classifier):
    predictor = runpy.run_path(str(classifier / "onnx/predictor.py"))["Predictor"](classifier / "onnx")
    assert [predictor.predict(text)["unknown_text"] for text in (LINES[0], "水車在河上")] == [False, True]


def test_what_cannot_be_exported_is_refused(classifier, tmp_path, capsys, monkeypatch):
    def error(model, *options, folder=tmp_path / "out"):
        return cli_error(capsys, "export", "--model", model, "--output-dir", folder, *options)

    assert "holds a model" in error(classifier, "--overwrite", folder=classifier)
    assert "--doc-stride has no effect" in error(classifier, "--doc-stride", 4)
    assert "has no head" in error(saved_with_tokenizer(xl.XLNetModel, tmp_path / "body"))
    assert "on a language model" in error(saved_with_tokenizer(TRANSFO_XL, tmp_path / "lm"), "--max-length", 16)
    xl.quantize(tiny(XLNET)).save_pretrained(tmp_path / "int8")
    assert "int8 model, which cannot be exported" in error(tmp_path / "int8")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "`onnx` extra" in error(classifier)
    assert not (tmp_path / "out").exists()
