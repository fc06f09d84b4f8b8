"""The jobs on a CUDA GPU, in each precision."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from helpers import close, run_cli, saved_with_tokenizer, tiny, tokens
from on_gpu import DEVICE, IS_REHEARSAL, MARKS, on_device, rehearse_16_bits
from short_runs import OPTIONS, logged, resume, run, stopped, weights
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import transformers_xl as xl
from transformers_xl.modeling.attention.segment import Segment

pytestmark = [*MARKS, pytest.mark.usefixtures("in_a_folder_with_data")]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
LANGUAGE_MODELS = [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel]
CLASSIFIERS = [xl.TransfoXLForSequenceClassification, xl.XLNetForSequenceClassification]
LABELS = {"id2label": {0: "coal", 1: "other"}, "n_layer": 2}


@pytest.fixture(autouse=True)
def with_16_bits(monkeypatch):
    if IS_REHEARSAL:
        rehearse_16_bits(monkeypatch)


@contextmanager
def attending_in(dtype):
    """Require that the job's attention runs on the GPU, and in this type."""
    attend, seen = Segment.attend, set()

    def watched(segment, queries, *others):
        seen.add((queries.device.type, queries.dtype))
        return attend(segment, queries, *others)

    with patch.object(Segment, "attend", watched):
        yield
    assert seen == {(DEVICE, dtype)}


@pytest.mark.parametrize("job, model", [*((job, None) for job in OPTIONS), ("finetune", xl.XLNetModel)])
def test_training_in_16_bits_follows_float32_and_resumes(job, model):
    options = {} if model is None else {"model": saved_with_tokenizer(model, "base", n_layer=1)}
    options |= {"preset": None, "config_overrides": None} if options else {}
    with attending_in(torch.float32):
        run(job, "exact", **options)
    for flag, dtype in DTYPES.items():
        with attending_in(dtype):
            run(job, flag, **options, **{flag: True})
            stopped(job, output_dir=f"{flag}-resumed", **options, **{flag: True})
        with attending_in(dtype):
            resume(job, f"{flag}-resumed")
        # The loss scaler may skip the first steps, so only their losses need be those of float32.
        count = 1 if flag == "fp16" else 6
        assert logged(flag)[:count] == pytest.approx(logged("exact")[:count], abs=0.05)
        assert logged(f"{flag}-resumed") == pytest.approx(logged(flag), abs=0.01)
        assert {tensor.dtype for tensor in weights(flag).values()} == {torch.float32}
        close(weights(f"{flag}-resumed"), weights(flag), 1e-3)  # A GPU adds some gradients in no fixed order.


@pytest.mark.parametrize("cls", CLASSIFIERS)
@pytest.mark.parametrize("flags, dtype, tolerance", [((), torch.float32, 1e-4), (("--bf16",), torch.bfloat16, 0.02)])
@torch.no_grad()
def test_predict_gives_the_scores_of_the_cpu(cls, flags, dtype, tolerance, capsys):
    folder = saved_with_tokenizer(cls, "model", **LABELS)
    with attending_in(dtype):
        rows = run_cli(capsys, "predict", "--model", folder, "--file", "valid.csv", *flags)["predictions"]
    model, tokenizer = (auto.from_pretrained(folder) for auto in (AutoModelForSequenceClassification, AutoTokenizer))
    for row in rows[:8]:
        expected = model(**tokenizer(row["text"], return_tensors="pt")).logits.softmax(dim=-1).max()
        assert row["score"] == pytest.approx(expected.item(), abs=tolerance)


@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
def test_generate_writes_the_text_of_the_cpu(cls, capsys):
    folder, prompt = saved_with_tokenizer(cls, "model", n_layer=2), "the miller sold"
    line = "generate", "--model", folder, "--prompt", prompt, "--max-new-tokens", 5, "--temperature", 0
    with attending_in(torch.float32):
        text = run_cli(capsys, *line)["text"]
    with attending_in(torch.bfloat16):
        assert run_cli(capsys, *line, "--bf16")["tokens"] == 5
    model, tokenizer = (auto.from_pretrained(folder) for auto in (AutoModelForCausalLM, AutoTokenizer))
    ids = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids
    expected = model.generate(ids, max_new_tokens=5, do_sample=False, eos_token_id=None)
    assert text.split() == tokenizer.decode(expected[0]).split()


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetForSequenceClassification])
def test_the_export_command_runs_beside_a_gpu(cls, capsys):
    """It compares the graph with the model itself, and fails if they differ."""
    pytest.importorskip("onnxruntime")
    folder = saved_with_tokenizer(cls, "model", n_layer=1)
    assert "model.onnx" in run_cli(capsys, "export", "--model", folder, "--output-dir", "served")["files"]


@torch.no_grad()
def test_a_program_exported_on_the_gpu_runs_there():
    model, ids = tiny(xl.XLNetForSequenceClassification, n_layer=1).to(DEVICE), tokens(3, 11)
    inputs = on_device({"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": ids % 2})
    close(xl.export(model, mem_len=0).module()(**inputs)["logits"], model(**inputs).logits)
