"""A head gets the inputs that it was trained with, or the call is refused. Nothing is guessed."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from helpers import REFERENCE, XLNET, close, padded, python, randomise, stock_xlnet, tiny, tokens
from safetensors.torch import load_file, load_model, save_file

import transformers_xl as xl

TEXTS = ["the miller sold flour near the bridge .", "coal"]
Classifier = xl.XLNetForSequenceClassification


class Subclass(hf.XLNetForSequenceClassification):
    pass


def stock(cls=hf.XLNetForSequenceClassification, **options):
    return randomise(cls(hf.XLNetConfig(**XLNET | {"dropout": 0.0, "summary_last_dropout": 0.0} | options)))


def batch(side):
    return padded([tokens(7), tokens(3)], side)


@pytest.fixture
def base(tmp_path):
    """Like xlnet-base-cased: a language model, whose tokenizer gives segment ids here and none in transformers 5."""
    stock(hf.XLNetLMHeadModel, vocab_size=len(xl.XLNetTokenizer(REFERENCE / "spiece.model"))).save_pretrained(tmp_path)
    shutil.copy(REFERENCE / "spiece.model", tmp_path)
    return tmp_path


def test_a_subclass_of_the_stock_classifier(tmp_path):
    theirs, inputs = stock(Subclass), batch("right")
    theirs.save_pretrained(tmp_path)
    close(hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits, theirs(**inputs).logits)


def from_safetensors(model, source, folder):
    save_file(source.state_dict(), folder / "weights.safetensors")
    model.load_state_dict(load_file(folder / "weights.safetensors"))


def by_load_model(model, source, folder):
    save_file(source.state_dict(), folder / "weights.safetensors")
    load_model(model, folder / "weights.safetensors")


def renamed_in_place(model, source, folder):
    weights = torch.nn.DataParallel(source).state_dict()
    for name in list(weights):
        weights[name.removeprefix("module.")] = weights.pop(name)
    model.load_state_dict(weights)


@pytest.mark.parametrize("load", [from_safetensors, by_load_model, renamed_in_place])
@pytest.mark.parametrize("is_stock", [True, False])
def test_weights_without_a_record(load, is_stock, tmp_path):
    source, model = stock() if is_stock else tiny(Classifier), tiny(Classifier)
    load(model, source, tmp_path)
    model.save_pretrained(tmp_path)
    for loaded in (model, Classifier.from_pretrained(tmp_path)):
        left, right = batch("left"), batch("right")
        close(loaded(**left).logits, source(**left).logits)
        with pytest.raises(ValueError, match="summary_skips_padding=False"):
            loaded(**right)
        loaded.config.summary_skips_padding = not is_stock
        load(loaded, source, tmp_path)
        close(loaded(**right).logits, source(**right).logits)


def test_a_trained_head_keeps_its_record_when_its_best_weights_come_back():
    model, inputs = tiny(Classifier), batch("right")
    model.train()(**inputs, labels=torch.tensor([0, 1])).loss.backward()
    expected = model.eval()(**inputs).logits
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()})
    close(model(**inputs).logits, expected)


def test_a_new_head_skips_padding_whatever_head_the_folder_had(tmp_path):
    stock(hf.XLNetForTokenClassification).save_pretrained(tmp_path)
    model, inputs = Classifier.from_pretrained(tmp_path), batch("right")
    close(model(**inputs).logits[1:], model(inputs["input_ids"][1:, :3]).logits)


@pytest.mark.parametrize(
    "name",
    ["SequenceClassification", "TokenClassification", "QuestionAnsweringSimple", "QuestionAnswering", "MultipleChoice"],
)
def test_a_head_from_transformers_5_with_the_base_tokenizer(name, base):
    theirs, folder = getattr(hf, f"XLNetFor{name}").from_pretrained(base), base / "trained"
    randomise(theirs).save_pretrained(folder)
    plain, inputs = (
        library.XLNetTokenizer.from_pretrained(base)([TEXTS[0]] * 2, TEXTS[:1] * 2, return_tensors="pt")
        for library in (hf, xl)
    )
    if name == "MultipleChoice":
        plain, inputs = ({key: value[None] for key, value in each.items()} for each in (plain, inputs))
    field = {"QuestionAnswering": "cls_logits", "QuestionAnsweringSimple": "start_logits"}.get(name, "logits")
    load = getattr(xl, f"XLNetFor{name}").from_pretrained
    with pytest.raises(ValueError, match="uses_segment_ids=False"):
        load(folder)(**inputs)
    close(load(folder)(**plain)[field], theirs(**plain)[field])
    close(load(folder, uses_segment_ids=False)(**inputs)[field], theirs(**plain)[field])
    own_ids = inputs | {"token_type_ids": inputs["token_type_ids"].clamp(max=1)}
    close(load(folder)(**own_ids)[field], theirs(**own_ids)[field])

    names = ["input_ids", "token_type_ids", "attention_mask"]
    hf.XLNetTokenizer.from_pretrained(base, model_input_names=names).save_pretrained(folder)
    close(load(folder)(**inputs)[field], theirs(**inputs)[field])


def test_a_head_from_transformers_4_gets_segment_ids(base):
    theirs = randomise(hf.XLNetForSequenceClassification.from_pretrained(base))
    theirs.save_pretrained(base)
    config = json.loads((base / "config.json").read_text()) | {"transformers_version": "4.28.1"}
    (base / "config.json").write_text(json.dumps(config))
    inputs = hf.AutoTokenizer.from_pretrained(base)(TEXTS, TEXTS, padding=True, return_tensors="pt")
    close(Classifier.from_pretrained(base)(**inputs).logits, theirs(**inputs).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_predict_on_a_stock_classifier(side, base):
    theirs = randomise(hf.XLNetForSequenceClassification.from_pretrained(base))
    tokenizer = hf.XLNetTokenizer.from_pretrained(base, padding_side=side)
    theirs.save_pretrained(base), tokenizer.save_pretrained(base)
    if side == "right":
        with pytest.raises(ValueError, match="summary_skips_padding"):
            xl.predict(base, TEXTS)
        return
    expected = theirs(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(-1).amax(-1)
    close(torch.tensor([row["score"] for row in xl.predict(base, TEXTS)["predictions"]]), expected)


@pytest.mark.parametrize("options", [{"segment_len": 4}, {"summary_type": "mean"}, {"summary_type": "first"}], ids=str)
def test_plain_transformers_refuses_a_model_that_it_would_run_otherwise(options, tmp_path):
    model, inputs = tiny(Classifier, **options), batch("left")
    for _ in range(2):
        model.save_pretrained(tmp_path)
        with pytest.raises(KeyError, match="import transformers_xl"):
            hf.XLNetForSequenceClassification.from_pretrained(tmp_path)
        loaded = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)
        close(loaded(**inputs).logits, model(**inputs).logits)
        model = loaded


@pytest.mark.parametrize("order", [1, -1])
def test_plain_transformers_refuses_our_head_with_right_padding(order, base):
    folder = base / "trained"
    for part in [Classifier.from_pretrained(base), xl.XLNetTokenizer.from_pretrained(base, padding_side="right")][
        ::order
    ]:
        part.save_pretrained(folder)
    assert hf.pipeline("text-classification", str(folder)).tokenizer.padding_side == "right"
    with pytest.raises((KeyError, ValueError), match="import transformers_xl"):
        hf.XLNetForSequenceClassification.from_pretrained(folder), hf.XLNetTokenizer.from_pretrained(folder)


def test_plain_transformers_refuses_a_tokenizer_that_keeps_accents(tmp_path):
    tokenizer = xl.XLNetTokenizer.from_text(["un café à Zürich", "déjà vu"] * 20, 40)
    tokenizer.save_pretrained(tmp_path)
    assert hf.AutoTokenizer.from_pretrained(tmp_path)("café").input_ids == tokenizer("café").input_ids
    with stock_xlnet(), pytest.raises(ValueError, match="keeps accents"):
        hf.AutoTokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize("skips_padding", [True, False])
@pytest.mark.parametrize("task_type", ["SEQ_CLS", None])
def test_an_adapter_brings_its_record(skips_padding, task_type, tmp_path):
    config = peft.LoraConfig(task_type=task_type, target_modules=["layer_1", "q"], init_lora_weights=False)
    ours, inputs = peft.get_peft_model(tiny(Classifier, summary_skips_padding=skips_padding), config), batch("right")
    ours.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(tiny(Classifier, summary_skips_padding=not skips_padding), tmp_path)
    assert loaded.peft_config["default"].task_type == task_type
    close(loaded(**inputs).logits, ours(**inputs).logits)


def test_plain_peft_refuses_a_checkpoint_of_finetune(base):
    (base / "a.csv").write_text("text,label\n" + "".join(f"{text},{len(text) % 2}\n" for text in TEXTS))
    options = {"task": "classification", "train_file": base / "a.csv", "max_steps": 1, "lora": True}
    xl.finetune(model=base, output_dir=base / "out", **options)
    program = "import peft, transformers as hf, sys; model = hf.AutoModelForSequenceClassification.from_pretrained"
    program += "(sys.argv[1]); peft.PeftModel.from_pretrained(model, sys.argv[2])"
    finished = python("-c", program, base, base / "out/checkpoint-1", check=False)
    assert finished.returncode and "adapters on XLNet's attention" in finished.stderr
