"""Padding, precision, training and bad input, for every head of both models."""

import warnings

import pytest
import torch
from helpers import TRANSFO_XL, VOCAB, close, padded, tiny, tokens
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import transformers_xl as xl

HEADS = [
    xl.TransfoXLLMHeadModel,
    xl.TransfoXLForSequenceClassification,
    xl.XLNetLMHeadModel,
    xl.XLNetForSequenceClassification,
    xl.XLNetForTokenClassification,
    xl.XLNetForMultipleChoice,
    xl.XLNetForQuestionAnsweringSimple,
    xl.XLNetForQuestionAnswering,
]
each_head = pytest.mark.parametrize("cls", HEADS)


def labelled(cls, inputs):
    """Add labels that depend only on each row's real tokens."""
    ids, name = inputs["input_ids"], cls.__name__
    mask = inputs.get("attention_mask", torch.ones_like(ids)).long()
    first = mask.argmax(dim=1)
    if name == "TransfoXLLMHeadModel":
        return {**inputs, "labels": ids}
    if name == "XLNetLMHeadModel":
        order = torch.ones(ids.shape[1], ids.shape[1]).triu().expand(len(ids), -1, -1)
        return {**inputs, "perm_mask": order, "input_q": mask, "labels": ids}
    if "Token" in name:
        return {**inputs, "labels": ids % 2}
    if "Question" in name:
        extra = {} if "Simple" in name else {"is_impossible": mask.sum(dim=1) % 2}
        return {**inputs, "start_positions": first, "end_positions": first + 1, **extra}
    if "Choice" in name:
        choices = {key: torch.stack([value, value], dim=1) for key, value in inputs.items()}
        choices["input_ids"][:, 1] = ids // 2
        return {**choices, "labels": mask.sum(dim=1) % 2}
    return {**inputs, "labels": mask.sum(dim=1) % 2}


@pytest.mark.parametrize("side", ["left", "right"])
@each_head
def test_padding_changes_no_loss(cls, side):
    model, row = tiny(cls), tokens(6)
    batch = padded([row], side, length=10)
    batch["attention_mask"] = batch["attention_mask"].bool()
    close(model(**labelled(cls, batch)).loss, model(**labelled(cls, {"input_ids": row[None]})).loss)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("summary", ["last", "first", "mean", "cls_index", "attn", None])
def test_a_classifier_gives_the_unpadded_logits(summary, side):
    cls = xl.XLNetForSequenceClassification if summary else xl.TransfoXLForSequenceClassification
    model, rows = tiny(cls, summary_type=summary, pad_token_id=5), [tokens(9), tokens(1), tokens(4)]
    expected, batch = torch.cat([model(row[None]).logits for row in rows]), padded(rows, side)
    close(model(**batch).logits, expected)
    close(model(**batch, output_hidden_states=True).logits, expected)
    if not summary:
        close(model(batch["input_ids"]).logits, expected)


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
@each_head
def test_16_bits_work_with_fully_masked_rows(cls, precision, tmp_path):
    exact = tiny(cls)
    exact.save_pretrained(tmp_path)
    model = cls.from_pretrained(tmp_path, dtype="float32" if precision == "autocast" else precision)
    inputs = labelled(cls, padded([tokens(8), tokens(0), tokens(3)], "left"))
    with torch.autocast("cpu", enabled=precision == "autocast"):
        loss = model.train()(**inputs).loss
        with torch.no_grad():
            assert model.eval()(**inputs, mems=model(**inputs).mems).loss.isfinite()
    loss.backward()
    assert loss.item() == pytest.approx(exact(**inputs).loss.item(), rel=0.05)
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize("reentrant", [False, True])
@each_head
def test_gradient_checkpointing_changes_no_gradient(cls, reentrant):
    model, inputs = tiny(cls, dropout=0.1).train(), labelled(cls, padded([tokens(8), tokens(3)], "left"))

    def gradients():
        torch.manual_seed(0)
        model.zero_grad()
        model(**inputs).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert model.is_gradient_checkpointing
    close(gradients(), expected, 1e-5)


@each_head
def test_accumulation_gives_the_gradient_of_the_whole_batch(cls, tmp_path):
    batch = labelled(cls, {"input_ids": tokens(8, 7)})
    if batch.get("labels", torch.zeros(1)).dim() == 2:
        batch["labels"] = batch["labels"].masked_fill(torch.rand(8, 7) < 0.4, -100)
    rows = [{key: value[row] for key, value in batch.items()} for row in range(8)]

    def trained(size):
        arguments = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=8 // size,
            max_steps=1,
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0,
            save_strategy="no",
            use_cpu=True,
        )
        trainer = Trainer(tiny(cls), arguments, train_dataset=rows)
        trainer.train()
        assert trainer.evaluate(rows)["eval_loss"] > 0
        return trainer.model.state_dict()

    close(trained(2), trained(8), 1e-5)


@each_head
def test_inputs_embeds_stand_for_ids(cls):
    model, inputs = tiny(cls), labelled(cls, {"input_ids": tokens(2, 7)})
    expected = model(**inputs).loss
    close(model(inputs_embeds=model.get_input_embeddings()(inputs.pop("input_ids")), **inputs).loss, expected)


@pytest.mark.parametrize("cls", HEADS[:6])
def test_ignored_labels_give_a_finite_loss_and_stay_untouched(cls):
    inputs = labelled(cls, {"input_ids": tokens(2, 7)})
    inputs["labels"] = torch.full_like(inputs["labels"], -100)
    loss = tiny(cls).train()(**inputs).loss
    loss.backward()
    assert loss == 0 and (inputs["labels"] == -100).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"div_val": 1},
        {"div_val": 1, "d_embed": 24},
        {"cutoffs": [], "div_val": 1, "d_embed": 24, "untie_r": False},
        {"tie_word_embeddings": False},
        {"proj_share_all_but_first": False, "init": "uniform"},
    ],
    ids=str,
)
def test_a_bare_config_trains_resizes_saves_and_reloads(options, tmp_path):
    model, ids = AutoModelForCausalLM.from_config(xl.TransfoXLConfig(**{**TRANSFO_XL, **options})), tokens(3, 9)
    assert all(parameter.abs().max() < 1.2 for parameter in model.parameters())
    output = model(ids, labels=ids)
    assert 3 < output.loss < 6 and (output.logits is None) == bool(model.config.cutoffs)
    before = model.get_input_embeddings()(ids)
    model.resize_token_embeddings(VOCAB + 3)
    close(model.get_input_embeddings()(ids), before, 0)
    model.eval().save_pretrained(tmp_path)
    again, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()) and again.num_parameters() == model.num_parameters()
    ids[0, 3] = VOCAB + 2
    logits = again(ids).logits
    close(logits, model(ids).logits, 0)
    close(logits.exp().sum(dim=-1), torch.ones(3, 9))
    close(again(ids, shift_labels=ids, output_logits=False).losses, -logits.gather(2, ids[..., None])[..., 0])


def test_adaptive_training_builds_nothing_as_large_as_the_logits():
    model = tiny(xl.TransfoXLLMHeadModel, vocab_size=20_000, cutoffs=[100, 1000]).train()
    ids = torch.randint(1100, (4, 64))
    with torch.profiler.profile(profile_memory=True) as profile:
        model(ids, labels=ids).loss.backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < ids.numel() * 20_000 * 4 / 4


def test_xlnet_warns_when_it_can_see_its_labels():
    model, ids = tiny(xl.XLNetLMHeadModel), tokens(2, 5)
    with pytest.warns(UserWarning, match="perm_mask"):
        model(ids, labels=ids)
    embedded, inside, after = model.get_input_embeddings()(ids), torch.full((2, 1), 3), torch.full((2, 1), 5)
    with pytest.warns(UserWarning, match="perm_mask"):
        model(inputs_embeds=embedded, target_positions=inside, labels=ids[:, 3:4])
    with warnings.catch_warnings(action="error"):
        model(inputs_embeds=embedded, target_positions=after, labels=ids[:, :1])
        model(**labelled(xl.XLNetLMHeadModel, {"input_ids": ids}))


@each_head
def test_bad_input_is_named(cls):
    model, good = tiny(cls), labelled(cls, {"input_ids": tokens(2, 7)})
    ids = good["input_ids"]
    for inputs, error, message in [
        ({"input_ids": ids[..., :0]}, ValueError, "empty"),
        ({"input_ids": ids * 0 + VOCAB}, ValueError, f"holds {VOCAB}.*{VOCAB} tokens"),
        ({"input_ids": ids * 0 - 1}, ValueError, "holds -1"),
        ({"input_ids": ids.float()}, TypeError, "integers"),
        ({"input_ids": ids.flatten()}, ValueError, "batch, .*length"),
        ({"input_ids": ids, "atention_mask": ids}, TypeError, "atention_mask"),
        ({"input_ids": ids, "attention_mask": ids[..., 1:]}, ValueError, "attention_mask"),
        ({}, ValueError, "input_ids"),
        *([({**good, "labels": good["labels"] * 0 + 99}, ValueError, "labels holds 99")] if "labels" in good else []),
    ]:
        with pytest.raises(error, match=message):
            model(**inputs)


def test_bi_data_needs_an_even_batch():
    with pytest.raises(ValueError, match="bi_data.*even.*3"):
        tiny(xl.XLNetModel, bi_data=True)(tokens(3, 4))


def test_downstream_code_can_subclass_and_reach_in():
    class RecommenderConfig(xl.XLNetConfig):
        @classmethod
        def build(cls, width):
            return cls(d_model=width, n_head=2, n_layer=2, d_inner=8, vocab_size=1, total_seq_length=20)

    model = xl.XLNetModel(RecommenderConfig.build(8))
    assert model.config.total_seq_length == 20 and model.config.hidden_size == 8
    model.layer[0].requires_grad_(False)
    model(inputs_embeds=torch.randn(2, 5, 8))[0].sin().sum().backward()
    assert [layer.ff.layer_1.weight.grad is None for layer in model.layer] == [True, False]
    model.layer = model.layer[:1]
    first = model.eval()(inputs_embeds=torch.randn(2, 5, 8))
    assert len(model(inputs_embeds=torch.randn(2, 5, 8), mems=first.mems).mems) == 1
