"""Padding, precision, training and bad input, for every head of both models."""

import inspect
import re

import pytest
import torch
from every_head import HEADS, labelled
from helpers import TRANSFO_XL, VOCAB, close, padded, randomise, tiny, tokens
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import transformers_xl as xl
from transformers_xl.modeling.fast import large_table

each_head = pytest.mark.parametrize("cls", HEADS)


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


@pytest.mark.parametrize("cls", HEADS[:7])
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


@pytest.mark.parametrize("use", ["backward", "twice", "two calls", "grad", "hooked", "second order"])
@pytest.mark.parametrize("cls", HEADS[:2])
def test_a_large_table_gets_a_plain_embedding_s_gradient(cls, use, monkeypatch):
    inputs = labelled(cls, {"input_ids": tokens(2, 7)})

    def gradient(kind):
        model = tiny(cls, div_val=1).train()
        model.set_attn_implementation("eager")
        table = model.get_input_embeddings().emb_layers[0]
        assert type(table) is kind
        if use == "hooked":
            table.weight.register_hook(lambda grad: grad * 2)
        loss = sum(model(**inputs).loss for _ in range(2 if use == "two calls" else 1))
        if use in ("grad", "second order"):
            (first,) = torch.autograd.grad(loss, table.weight, create_graph=use == "second order")
            return first if use == "grad" else torch.autograd.grad(first.square().sum(), table.weight)
        for _ in range(2 if use == "twice" else 1):
            loss.backward(retain_graph=True)
        return table.weight.grad

    expected = gradient(torch.nn.Embedding)
    monkeypatch.setattr(large_table, "MIN_WEIGHTS", 0)
    close(gradient(large_table.LargeTable), expected)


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


@each_head
def test_unset_arguments_are_accepted_and_set_ones_are_not(cls):
    model, inputs = tiny(cls), labelled(cls, {"input_ids": tokens(2, 7)})
    close(model(**inputs, head_mask=None, position_ids=None, token_type_ids=None).loss, model(**inputs).loss, 0)
    with pytest.raises(TypeError, match="position_ids"):
        model(**inputs, position_ids=torch.arange(7)[None])


@each_head
def test_the_config_switches_attentions_on_after_loading(cls, tmp_path):
    model, inputs = tiny(cls), labelled(cls, {"input_ids": tokens(2, 7)})
    expected = model(**inputs, output_attentions=True).attentions
    model.config.output_attentions = True
    model.save_pretrained(tmp_path)
    for switched in (model, cls.from_pretrained(tmp_path, attn_implementation="sdpa")):
        close(switched(**inputs).attentions, expected)


@each_head
def test_masks_and_labels_follow_the_hidden_states_to_another_device(cls):
    """The meta device stands in for the second card of a `device_map`."""
    model = tiny(cls, tie_word_embeddings=False, proj_share_all_but_first=False)
    for name, part in model.named_children():
        if name != "transformer":
            part.to("meta")
    model.transformer.register_forward_hook(lambda _, __, base: type(base)(base.last_hidden_state.to("meta")))
    extra = {"p_mask": torch.zeros(2, 7)} if cls is xl.XLNetForQuestionAnswering else {}
    for inputs in ({"input_ids": tokens(2, 7)}, padded([tokens(7), tokens(3)], "left")):
        assert model(**labelled(cls, inputs), **extra).loss.is_meta


@pytest.mark.parametrize("cls", HEADS[:5])
def test_a_reset_starts_a_row_afresh(cls):
    model, ids = tiny(cls, **({"attn_type": "uni"} if "XLNet" in cls.__name__ else {})), tokens(1, 9)
    logits, alone = model(ids, resets=torch.arange(9)[None] == 4).logits, model(ids[:, 4:]).logits
    close(logits if logits.dim() == 2 else logits[:, 4:], alone)


def test_no_position_predicts_across_a_reset():
    model, ids, resets = tiny(xl.TransfoXLLMHeadModel), tokens(1, 9), torch.arange(9)[None] == 4
    first, second = (model(part, labels=part).losses for part in ids.split([4, 5], dim=1))
    output = model(ids, labels=ids, resets=resets)
    close(output.losses, torch.cat([first, torch.zeros(1, 1), second], dim=1))
    close(output.loss, (first.sum() + second.sum()) / 7)
    assert (model(ids, shift_labels=ids, resets=resets).losses > 0).all()


@each_head
def test_each_argument_is_documented(cls):
    for documented, names in (
        (cls.forward, list(inspect.signature(cls.forward).parameters)[1:]),
        (cls.config_class, inspect.get_annotations(cls.config_class)),
    ):
        assert set(names) <= set(re.findall(r"^    \**(\w+): ", inspect.getdoc(documented), re.MULTILINE))


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
def test_a_user_s_own_parameters_never_hold_garbage(cls, tmp_path):
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.opening = torch.nn.Parameter(torch.full((500,), 2.0))

    class ResetGate(Gate):
        def reset_parameters(self):
            torch.nn.init.constant_(self.opening, 3.0)

    class Adapter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = torch.nn.Linear(5, 5)

        def reset_parameters(self):
            self.up.weight.data.fill_(7.0)

    class Gated(cls):
        def __init__(self, config):
            super().__init__(config)
            self.gate, self.reset_gate, self.cell = Gate(), ResetGate(), torch.nn.GRUCell(25, 25)
            self.adapter = Adapter()
            self.post_init()

    plain = tiny(cls)
    plain.save_pretrained(tmp_path / "plain")
    fresh, loaded = Gated(plain.config), Gated.from_pretrained(tmp_path / "plain")
    assert (fresh.gate.opening == 2).all() and 0.015 < loaded.gate.opening.std() < 0.025
    for model in (fresh, loaded):
        assert (model.reset_gate.opening == 3).all() and 0.1 < model.cell.weight_hh.std() < 0.13
        assert (model.adapter.up.weight == 7).all() and not model.adapter.up.bias.any()
    assert all(0.005 < p.std() < 0.04 for name, p in fresh.named_parameters() if "r_w_bias" in name)
    trained = randomise(fresh)
    trained.save_pretrained(tmp_path / "trained")
    close(Gated.from_pretrained(tmp_path / "trained").state_dict(), trained.state_dict(), 0)


def test_only_the_pads_at_the_ends_of_an_unmasked_text_are_padding():
    model, ids = tiny(xl.TransfoXLForSequenceClassification, pad_token_id=5), torch.tensor([[5, 20, 5, 21, 22, 5, 5]])
    close(model(ids).logits, model(ids[:, 1:5], attention_mask=torch.ones(1, 4)).logits)


def test_freezing_an_adaptive_embedding_s_weight_freezes_its_tables():
    embedding = tiny(xl.TransfoXLModel).get_input_embeddings()
    embedding.weight.requires_grad_(False)
    assert not embedding.weight.requires_grad and not any(p.requires_grad for p in embedding.emb_layers.parameters())
    embedding.weight.requires_grad = True
    assert all(parameter.requires_grad for parameter in embedding.parameters())


@pytest.mark.parametrize(
    "cls, harmless, ignored",
    [
        (xl.XLNetConfig, {"dropatt": 0.1}, {"dropatt": 0.3}),
        (xl.XLNetConfig, {"untie_r": True}, {"untie_r": False}),
        (xl.TransfoXLConfig, {"ext_len": 0}, {"ext_len": 10}),
    ],
)
def test_an_option_that_would_be_ignored_is_refused_but_a_saved_config_loads(cls, harmless, ignored):
    saved = cls(**harmless).to_dict() | ignored
    with pytest.raises(ValueError, match=min(ignored)):
        cls(**ignored)
    assert cls.from_dict(saved).d_model == 1024
