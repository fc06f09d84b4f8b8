"""A program that worked with plain transformers gives the same answers after `import transformers_xl`."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from helpers import (
    REFERENCE,
    close,
    padded,
    saved_with_tokenizer,
    shared,
    stock_xlnet,
    story,
    tiny,
    tokens,
)
from safetensors.torch import load_file
from stock_models import saved_by_stock, stock
from torch import nn
from transformers.models.xlnet import modeling_xlnet

import transformers_xl as xl

TEXTS = ["the miller sold flour near the bridge .", "coal"]
MODELS = [name for name in xl.__all__ if name.startswith("XLNet") and ("Model" in name or "For" in name)]


def right_padded():
    return padded([tokens(7), tokens(3)], "right")


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"XLNetPreTrainedModel"}))
def test_we_are_the_stock_classes(name):
    ours, theirs = tiny(getattr(xl, name)), stock(name)
    assert isinstance(ours, hf.XLNetPreTrainedModel) and isinstance(ours.config, hf.XLNetConfig)
    for path, module in theirs.named_modules():
        if type(module).__module__ == modeling_xlnet.__name__:
            assert isinstance(ours.get_submodule(path), type(module)), path
    shapes = [[(key, value.shape) for key, value in model.state_dict().items()] for model in (ours, theirs)]
    assert shapes[0] == shapes[1]
    assert isinstance(xl.XLNetTokenizer(REFERENCE / "spiece.model"), hf.XLNetTokenizer)


@pytest.mark.parametrize("first, second", [(hf, xl), (xl, hf)])
def test_a_trainer_checkpoint_resumes_on_the_other_side(first, second, tmp_path):
    stock("XLNetModel").save_pretrained(tmp_path / "base")
    batch = padded([tokens(3 + row % 4) for row in range(8)], "right" if first is hf else "left")
    rows = [{name: column[row] for name, column in batch.items()} | {"labels": row % 2} for row in range(8)]
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "weight_decay": 0.1}
    for library, folder, checkpoint in ((first, "whole", None), (second, "resumed", tmp_path / "whole/checkpoint-2")):
        model = library.XLNetForSequenceClassification.from_pretrained(tmp_path / "base")
        arguments = hf.TrainingArguments(tmp_path / folder, use_cpu=True, per_device_train_batch_size=2, **options)
        hf.Trainer(model, arguments, train_dataset=rows).train(checkpoint and str(checkpoint))
    close(*(load_file(tmp_path / folder / "checkpoint-4/model.safetensors") for folder in ("whole", "resumed")))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("summary_type", ["last", "first", "mean"])
def test_a_stock_classifier_keeps_its_scores_also_when_saved_again(side, summary_type, tmp_path):
    model, tokenizer = saved_by_stock(tmp_path, padding_side=side, summary_type=summary_type)
    expected = model(**tokenizer(TEXTS, TEXTS[::-1] if side == "left" else None, padding=True, return_tensors="pt"))
    for _ in range(2):
        model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)
        tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
        inputs = tokenizer(TEXTS, TEXTS[::-1] if side == "left" else None, padding=True, return_tensors="pt")
        assert type(model) is xl.XLNetForSequenceClassification and type(tokenizer) is xl.XLNetTokenizer
        close(model(**inputs).logits, expected.logits)
        model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)


def test_a_tokenizer_that_stock_saved_encodes_as_it_did(tmp_path):
    theirs = hf.XLNetTokenizer.from_pretrained(shared("xlnet-spiece"))
    theirs.add_tokens(["<new>"])
    theirs.save_pretrained(tmp_path)
    texts = ["In 1796, A113, ปี <new> café 生活的", "a b c d e f g h"]
    for _ in range(2):
        ours = hf.AutoTokenizer.from_pretrained(tmp_path)
        assert type(ours) is xl.XLNetTokenizer and len(ours) == len(theirs)
        for options in ({}, {"text_pair": texts[::-1], "truncation": True, "max_length": 10}, {"text_pair": ["", " "]}):
            assert ours(texts, padding=True, **options).data == theirs(texts, padding=True, **options).data
        ours.save_pretrained(tmp_path)


def test_a_head_that_stock_adds_to_our_pretrained_model_pools_as_stock_does(tmp_path):
    tiny(xl.XLNetLMHeadModel).save_pretrained(tmp_path)
    theirs, inputs = hf.XLNetForSequenceClassification.from_pretrained(tmp_path), right_padded()
    assert xl.XLNetForSequenceClassification.from_pretrained(tmp_path).config.summary_skips_padding
    theirs.save_pretrained(tmp_path)
    close(xl.XLNetForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits, theirs(**inputs).logits, 1e-6)


def test_a_state_dict_brings_its_pooling(tmp_path):
    inputs, model = right_padded(), tiny(xl.XLNetForSequenceClassification)
    for source in (stock(), tiny(xl.XLNetForSequenceClassification)):
        torch.save(source.state_dict(), tmp_path / "weights.pt")
        model.load_state_dict(torch.load(tmp_path / "weights.pt"))
        close(model(**inputs).logits, source(**inputs).logits)


def test_folders_of_version_4_and_of_the_authors_keep_their_segment_ids(tmp_path):
    saved_by_stock(tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert "token_type_ids" not in hf.AutoTokenizer.from_pretrained(tmp_path)("a")
    del settings["backend"]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert "token_type_ids" in hf.AutoTokenizer.from_pretrained(tmp_path)("a")


def test_another_architecture_keeps_transformers_tokenizer(tmp_path):
    shutil.copy(REFERENCE / "spiece.model", tmp_path)
    hf.BertConfig().save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "XLNetTokenizer"}')
    assert type(hf.AutoTokenizer.from_pretrained(tmp_path)) is hf.XLNetTokenizer


def test_a_stock_folder_with_mem_len_0_keeps_everything(tmp_path):
    stock("XLNetModel", mem_len=0).save_pretrained(tmp_path)
    assert len(hf.AutoModel.from_pretrained(tmp_path)(tokens(1, 30)).mems[0]) == 30
    tiny(xl.XLNetModel, mem_len=0).save_pretrained(tmp_path)
    assert hf.AutoModel.from_pretrained(tmp_path)(tokens(1, 30)).mems is None


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels, **kwargs):
        return self.inner(input_ids, labels=labels, **kwargs)


@pytest.mark.parametrize("cls", [xl.XLNetForSequenceClassification, xl.TransfoXLForSequenceClassification])
@pytest.mark.parametrize("labels", [[0, 1, 1, 0], [[0.0, 1.0]] * 4])
def test_a_user_s_wrapper_trains_and_evaluates(cls, labels, tmp_path):
    rows, weights = [{"input_ids": tokens(5), "labels": label} for label in labels], []
    for size in (4, 2):
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size, "optim": "sgd"}
        arguments = hf.TrainingArguments(
            tmp_path, use_cpu=True, max_steps=1, learning_rate=0.1, max_grad_norm=0, **options
        )
        trainer = hf.Trainer(
            Wrapper(tiny(cls)), arguments, train_dataset=rows, compute_metrics=lambda p: {"n": len(p[0][0])}
        )
        trainer.train()
        weights.append(trainer.model.state_dict())
    close(*weights)
    assert trainer.evaluate(rows)["eval_n"] == 4


class MeanPooling(nn.Module):
    def forward(self, hidden):
        return hidden.mean(dim=1)


@pytest.mark.parametrize("name", ["XLNetForSequenceClassification", "XLNetForTokenClassification"])
def test_parts_can_be_replaced(name):
    ours, theirs, inputs = tiny(getattr(xl, name)), stock(name), padded([tokens(7), tokens(3)], "left")
    ours.transformer = theirs.transformer
    close(ours(**inputs).logits, theirs(**inputs).logits)
    ours = tiny(getattr(xl, name))
    ours.sequence_summary = theirs.sequence_summary = MeanPooling()
    close(ours(**inputs).logits, theirs(**inputs).logits)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["layer_1"]},
        {"target_modules": "all-linear"},
        {"target_modules": ["layer_2"], "modules_to_save": ["sequence_summary", "logits_proj"]},
        {"target_modules": [], "target_parameters": ["rel_attn.q"]},
    ],
    ids=str,
)
def test_a_stock_adapter_loads_and_trains(options, tmp_path):
    config, inputs = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, **options), right_padded()
    theirs = peft.get_peft_model(stock(), config)
    theirs.save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(tiny(xl.XLNetForSequenceClassification), tmp_path, is_trainable=True)
    for model in (ours, theirs):
        model(**inputs, labels=torch.tensor([0, 1])).loss.backward()
    close(*({name: p.grad for name, p in model.named_parameters() if p.requires_grad} for model in (ours, theirs)))


@pytest.mark.parametrize("listed", [None, ["logits_proj", "sequence_summary"]])
def test_our_adapter_without_attention_keeps_its_pooling_and_serves_stock(listed, tmp_path):
    config = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["layer_1"], modules_to_save=listed, init_lora_weights=False
    )
    ours = peft.get_peft_model(tiny(xl.XLNetForSequenceClassification), config)
    ours.save_pretrained(tmp_path)
    for base, side in ((tiny(xl.XLNetForSequenceClassification), "right"), (stock(), "left")):
        inputs = padded([tokens(7), tokens(3)], side)
        close(peft.PeftModel.from_pretrained(base, tmp_path)(**inputs).logits, ours(**inputs).logits)


def test_a_merged_model_is_a_stock_model_again():
    adapted = peft.get_peft_model(tiny(xl.XLNetModel), peft.LoraConfig(init_lora_weights=False))
    ids, theirs = tokens(2, 5), stock("XLNetModel")
    expected, merged = adapted(ids)[0], adapted.merge_and_unload()
    assert list(merged.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict(merged.state_dict())
    close(theirs(ids)[0], expected)


@pytest.mark.parametrize("name", ["XLNetForQuestionAnsweringSimple", "XLNetForQuestionAnswering"])
def test_an_answer_at_a_pad_gives_stock_s_loss(name):
    inputs = padded([tokens(7), tokens(3)], "left")
    inputs |= {"start_positions": torch.tensor([2, 0]), "end_positions": torch.tensor([4, 0])}
    close(tiny(getattr(xl, name))(**inputs).loss, stock(name)(**inputs).loss)


def test_a_learned_first_memory_gets_stock_s_gradient():
    ids, mems = tokens(2, 5), [torch.randn(4, 2, 24, requires_grad=True) for _ in range(3)]
    outputs = [model(ids, mems=mems) for model in (tiny(xl.XLNetModel), stock("XLNetModel"))]
    close(*(torch.autograd.grad(output[0].square().sum(), mems) for output in outputs))
    assert not outputs[0].mems[0].requires_grad


@pytest.mark.parametrize("cls", [xl.XLNetLMHeadModel, xl.TransfoXLLMHeadModel])
def test_generate_passes_a_subclass_s_argument_on(cls):
    class Steered(cls):
        def forward(self, input_ids=None, attention_mask=None, favourite=None, **kwargs):
            output = super().forward(input_ids, attention_mask=attention_mask, **kwargs)
            output.logits[..., favourite] += 1000
            return output

    model = Steered(tiny(cls).config).eval()
    assert model.generate(tokens(1, 4), max_new_tokens=3, favourite=17)[0, 4:].tolist() == [17] * 3


def test_the_beam_head_with_labels_unpacks_as_stock_s():
    model, ids = tiny(xl.XLNetForQuestionAnswering), tokens(2, 7)
    labels = {"start_positions": torch.tensor([1, 2]), "end_positions": torch.tensor([3, 4])}
    loss, mems = model(ids, **labels, return_dict=False)
    output = model(ids, **labels)
    assert output[0] == loss and len(output[1]) == len(mems) == 3
    close(output["start_top_index"], model(ids).start_top_index)


def test_version_4_s_adaptive_softmax():
    model, ids = tiny(xl.TransfoXLLMHeadModel).train(), tokens(2, 7)
    hidden, output = model.transformer(ids)[0], model(ids, labels=ids)
    close(model.crit(hidden, ids), output.losses.flatten())
    close(model.crit(hidden, None), model(ids).logits.flatten(0, 1))
    with pytest.raises(KeyError, match="output_logits"):
        output["prediction_scores"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_pipeline_reads_question_and_passage_in_the_order_of_training(side, tmp_path):
    _, tokenizer = saved_by_stock(tmp_path, "XLNetForQuestionAnsweringSimple", side)
    answer, seen = hf.pipeline("question-answering", str(tmp_path)), []
    answer.model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["input_ids"]), with_kwargs=True)
    answer(question="who", context=TEXTS[0])
    pair = ("who", TEXTS[0]) if side == "right" else (TEXTS[0], "who")  # As in transformers' run_qa.py.
    assert seen[0][0].tolist() == tokenizer(*pair).input_ids


@pytest.mark.parametrize("cls", [xl.XLNetModel, xl.TransfoXLModel])
def test_version_4_s_encode(cls, tmp_path):
    tokenizer, text = hf.AutoTokenizer.from_pretrained(saved_with_tokenizer(cls, tmp_path)), TEXTS[0]
    assert len(tokenizer.encode("coal", max_length=30, pad_to_max_length=True)) == 30
    assert len(tokenizer("coal", max_length=30, pad_to_max_length=True).input_ids) == 30
    cut = tokenizer.encode(text, "coal", max_length=9, truncation_strategy="only_first")
    assert cut == tokenizer.encode(text, "coal", max_length=9, truncation="only_first") and len(cut) <= 9
    assert tokenizer.encode(tokenizer.tokenize(text)) == tokenizer.encode(text)


@pytest.mark.parametrize("cls", [xl.XLNetModel, xl.XLNetForSequenceClassification, xl.TransfoXLLMHeadModel])
def test_jit_trace_with_gradients_enabled(cls):
    model, ids = tiny(cls, return_dict=False), tokens(2, 6)
    close(torch.jit.trace(model, tokens(2, 6))(ids)[0], model(ids)[0])


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_our_fine_tuned_model_gives_predict_s_answers_in_plain_transformers(task, tmp_path):
    base = tmp_path / "base"
    saved_by_stock(base, "XLNetLMHeadModel", "right")
    texts = [" ".join(story(1 + row % 5, row).split()) for row in range(12)]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{text},{len(text) % 2}\n" for text in texts))
    xl.finetune(
        task=task, model=base, train_file=tmp_path / "a.csv", output_dir=tmp_path / "out", max_length=20, max_steps=2
    )
    rows = xl.predict(tmp_path / "out", tmp_path / "a.csv")["predictions"]
    with stock_xlnet():
        classify = hf.pipeline("text-classification", str(tmp_path / "out"))
        assert (
            type(classify.model) is hf.XLNetForSequenceClassification and type(classify.tokenizer) is hf.XLNetTokenizer
        )
        theirs = [row["score"] for row in classify(texts, truncation=True, batch_size=5)]
    assert theirs == pytest.approx([row.get("score", row["label"]) for row in rows], abs=1e-5)
    assert any(row["truncated"] for row in rows) and "token_type_ids" in classify.tokenizer("a")
    assert not xl.predict(tmp_path / "out", tmp_path / "a.csv", max_length=500)["truncated"]


def test_our_saved_tokenizer_pads_no_further_in_plain_transformers(tmp_path):
    xl.XLNetTokenizer(REFERENCE / "spiece.model").save_pretrained(tmp_path)
    assert len(hf.XLNetTokenizer.from_pretrained(tmp_path)("coal", padding="max_length").input_ids) < 9


@pytest.mark.parametrize("cls", [xl.XLNetForSequenceClassification, xl.TransfoXLForSequenceClassification])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_head", [True, False])
def test_qlora(cls, bits, has_head, tmp_path):
    pytest.importorskip("bitsandbytes")
    sizes = {"d_model": 64, "d_inner": 64, "d_head": 16, "n_layer": 1}
    (tiny(cls, **sizes) if has_head else tiny(cls, **sizes).base_model).save_pretrained(tmp_path / "base")

    def quantized():
        settings = hf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        model = cls.from_pretrained(tmp_path / "base", quantization_config=settings, device_map="cpu")
        return peft.prepare_model_for_kbit_training(model)

    model = peft.get_peft_model(quantized(), peft.LoraConfig(task_type="SEQ_CLS")).train()
    inputs, losses = right_padded() | {"labels": torch.tensor([0, 1])}, []
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    for _ in range(10):
        losses.append(model(**inputs).loss)
        losses[-1].backward(), optimizer.step(), optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2
    model.eval().save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(quantized(), tmp_path / "adapter", is_trainable=True).eval()
    close(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("cls", [xl.XLNetModel, xl.TransfoXLModel])
@pytest.mark.parametrize("wrap", [lambda table: table, nn.Sequential])
def test_a_larger_embedding_table(cls, wrap):
    model, table, ids = tiny(cls), nn.Embedding(100, 24), torch.tensor([[7, 61, 99]])
    model.set_input_embeddings(wrap(table))
    close(model(ids)[0], model(inputs_embeds=table(ids))[0])
    with pytest.raises((ValueError, IndexError), match="out of range"):
        model(ids + 1)


def test_larger_tables_in_a_language_model():
    model, ids = tiny(xl.TransfoXLLMHeadModel, cutoffs=[], div_val=1, d_embed=24), torch.tensor([[7, 61, 99]])
    model.set_input_embeddings(nn.Embedding(100, 24))
    model.set_output_embeddings(nn.Linear(24, 100))
    output = model(ids, labels=ids)
    close(output.loss, nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:]))


def test_cross_attention_is_refused():
    with pytest.raises(ValueError, match="add_cross_attention"):
        xl.TransfoXLConfig(add_cross_attention=True)


@pytest.mark.parametrize("cls, limit", [(xl.XLNetModel, "1,048,575"), (xl.TransfoXLModel, "65,536")])
def test_a_call_has_the_config_s_limit_on_mem_len(cls, limit):
    with pytest.raises(ValueError, match=f"the limit is {limit}"):
        tiny(cls)(tokens(1, 3), mem_len=10**9)
