"""int8 models through `save_pretrained`, the Hub, `from_pretrained` and the commands."""

import json
import pickle

import peft
import pytest
import torch
import transformers
from helpers import cli_error, python, run_cli, saved_with_tokenizer, story, tiny, tokens
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import transformers_xl as xl
from transformers_xl.quantization.int8_linear import Int8Linear

SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "transfo-xl": lambda: tiny(xl.TransfoXLLMHeadModel),
    "one table": lambda: tiny(xl.TransfoXLLMHeadModel, div_val=1),
    "xlnet": lambda: tiny(xl.XLNetLMHeadModel),
    "beam head": lambda: tiny(xl.XLNetForQuestionAnswering),
    "bfloat16": lambda: tiny(xl.XLNetForSequenceClassification, summary_type="attn").bfloat16(),
    "stock config": lambda: xl.XLNetModel(transformers.XLNetConfig(**SMALL, d_inner=8, d_head=8)),
    "stock class": lambda: transformers.XLNetModel(transformers.XLNetConfig(**SMALL, d_inner=8, d_head=8)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, intermediate_size=8)),
}


@pytest.mark.parametrize("kind", MODELS)
def test_saving_and_loading_changes_nothing(kind, tmp_path):
    model, ids = MODELS[kind](), tokens(2, 6)
    saved = int8 = xl.quantize(model)
    assert not hasattr(model.config, "quantization_config")
    for folder, shard_size in ((tmp_path / "first", "1GB"), (tmp_path / "again", "9KB")):
        pickle.loads(pickle.dumps(saved)).save_pretrained(folder, max_shard_size=shard_size)
        saved, info = type(model).from_pretrained(folder, output_loading_info=True, device_map="auto")
        assert not any(info.values())
        torch.testing.assert_close(saved.state_dict(), int8.state_dict(), atol=0, rtol=0)
        assert torch.equal(saved(ids)[0], int8(ids)[0])
    if model.can_generate():
        assert torch.equal(saved.generate(ids, max_new_tokens=4), int8.generate(ids, max_new_tokens=4))


def test_the_file_is_a_quarter_of_the_size_and_is_a_state_dict(tmp_path):
    model = tiny(xl.XLNetForSequenceClassification, d_model=256, d_inner=1024, n_layer=2)
    model.save_pretrained(tmp_path / "float")
    (int8 := xl.quantize(model)).save_pretrained(tmp_path / "int8")
    files = [tmp_path / name / "model.safetensors" for name in ("float", "int8")]
    whole, small = (file.stat().st_size - model.transformer.word_embedding.weight.nbytes for file in files)
    assert small < 0.265 * whole
    int8.load_state_dict(load_file(files[1]))


def test_the_body_loads_alone_and_under_another_head(tmp_path):
    int8, ids = xl.quantize(MODELS["xlnet"]()), tokens(2, 6)
    int8.save_pretrained(tmp_path / "whole")
    int8.transformer.save_pretrained(tmp_path / "body")
    for folder in tmp_path.iterdir():
        classifier = AutoModelForSequenceClassification.from_pretrained(folder)
        assert type(classifier.logits_proj) is torch.nn.Linear
        for body in (AutoModel.from_pretrained(folder), classifier.transformer):
            assert torch.equal(body(ids)[0], int8.transformer(ids)[0])


@pytest.mark.parametrize("cls", [xl.XLNetLMHeadModel, xl.TransfoXLLMHeadModel])
def test_a_push_and_a_load(cls, hub, tmp_path, capsys):
    folder = saved_with_tokenizer(cls, tmp_path / "model")
    expected = run_cli(capsys, "score", "--model", folder, "--text", "the miller sold flour", "--int8")
    int8, ids = xl.quantize(cls.from_pretrained(folder)), tokens(2, 6) % 20
    int8.push_to_hub("user/direct")
    int8.save_pretrained(folder)
    run_cli(capsys, "push", folder, "user/command")
    for name in ("user/direct", "user/command"):
        assert torch.equal(AutoModelForCausalLM.from_pretrained(name)(ids).logits, int8(ids).logits)
        assert b"import transformers_xl" in hub.repositories[name]["README.md"]
    assert run_cli(capsys, "score", "--model", "user/command", "--text", "the miller sold flour") == expected


def test_commands_run_it_or_say_why_not(tmp_path, capsys):
    folder = saved_with_tokenizer(xl.XLNetForSequenceClassification, tmp_path / "model")
    (file := tmp_path / "rows.csv").write_text("text,label\n" + "the town,0\nsold flour,1\n" * 4)
    expected = xl.predict(folder, file, int8=True)
    xl.quantize(AutoModelForSequenceClassification.from_pretrained(folder)).save_pretrained(folder)
    assert xl.predict(folder, file) == xl.predict(folder, file, int8=True) == expected
    training = "--task", "classification", "--train-file", file, "--output-dir", tmp_path / "out"
    assert "int8 model, which cannot be trained" in cli_error(capsys, "finetune", "--model", folder, *training)
    assert "int8" in cli_error(capsys, "compare", "--model", folder, "--file", file)

    folder = saved_with_tokenizer(xl.TransfoXLLMHeadModel, tmp_path / "lm")
    (file := tmp_path / "text.txt").write_text(story(20))
    expected = xl.evaluate_file(folder, file, int8=True)["loss"]
    xl.quantize(AutoModelForCausalLM.from_pretrained(folder)).save_pretrained(folder)
    assert xl.evaluate_file(folder, file)["loss"] == expected


WITHOUT_THE_PACKAGE = """
import sys
sys.modules["transformers_xl"] = None
from transformers import AutoModel, AutoModelForCausalLM
for folder in sys.argv[1:]:
    for auto in AutoModel, AutoModelForCausalLM:
        try:
            auto.from_pretrained(folder, trust_remote_code=True)
        except RuntimeError:
            print("refused")
"""


def test_plain_transformers_and_remote_code_refuse_it(tmp_path):
    folders = [tmp_path / "xlnet", tmp_path / "transfo-xl"]
    for folder in folders:
        xl.quantize(MODELS[folder.name]()).save_pretrained(folder)
    finished = python("-c", WITHOUT_THE_PACKAGE, *folders, cwd=tmp_path, HF_MODULES_CACHE=tmp_path / "modules")
    assert finished.stdout.split() == ["refused"] * 4 and "transformers_xl_int8" in finished.stderr


def test_what_cannot_be_saved_or_loaded_is_refused(tmp_path):
    model = MODELS["xlnet"]()
    xl.quantize(model).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="with an Auto class"):
        transformers.XLNetLMHeadModel.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="runs on the CPU"):
        AutoModel.from_pretrained(tmp_path, device_map={"": "disk"})
    whole, layer = load_file(tmp_path / "model.safetensors"), "transformer.layer.0.ff.layer_1"
    whole = {name: tensor.clone() for name, tensor in whole.items()}
    for tensors, message in (
        ({name: tensor for name, tensor in whole.items() if name != f"{layer}.scale"}, "lacks .*layer_1.scale"),
        ({name: tensor for name, tensor in whole.items() if name != f"{layer}.int8_weight"}, "lacks .*int8_weight"),
        (whole | {f"{layer}.int8_weight": torch.full((38, 24), 127, dtype=torch.int8)}, "between -64 and 64"),
        (model.transformer.state_dict(), "no safetensors file with int8"),
    ):
        save_file(tensors, tmp_path / "model.safetensors")
        with pytest.raises((ValueError, RuntimeError), match=message):
            AutoModel.from_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]

    adapted = xl.quantize(peft.get_peft_model(model, peft.LoraConfig(target_modules=["o"])))
    assert isinstance(adapted.get_base_model().lm_loss, Int8Linear)
    for part in (adapted, adapted.get_base_model()):
        with pytest.raises(ValueError, match="Merge any adapters"):
            part.save_pretrained(tmp_path / "adapted")


@pytest.mark.parametrize("cls", [xl.XLNetForSequenceClassification, xl.TransfoXLForSequenceClassification])
def test_another_number_of_labels_is_refused(cls, tmp_path):
    xl.quantize(tiny(cls)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="change the float model"):
        cls.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
