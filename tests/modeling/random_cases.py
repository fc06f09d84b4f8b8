"""Random models and inputs, on which each faster path is compared with the plain one."""

import random

import torch
from helpers import close, layers_of, tiny, tokens
from peft import LoraConfig, inject_adapter_in_model

import transformers_xl as xl
from transformers_xl.modeling.fast import cpu_ops

CLASSIFIERS = [xl.TransfoXLForSequenceClassification, xl.XLNetForSequenceClassification]


def random_case(seed):
    """A model and three segments of input, with a random mix of every option."""
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def maybe(chance=0.5):
        return draw.random() < chance

    batch, is_classifier = draw.choice([2, 4]), maybe(0.3)
    options = {"mem_len": draw.randint(1, 20), "clamp_len": draw.choice([-1, 1, 5]), "same_length": maybe()}
    if is_xlnet := maybe():
        options |= {"attn_type": draw.choice(["bi", "uni"]), "bi_data": maybe(0.3), "d_head": draw.choice([7, 16])}
        options |= {"reuse_len": draw.choice([None, 3]), "ff_activation": draw.choice(["gelu", "gelu_new", "relu"])}
        options |= {"summary_type": draw.choice(["last", "first", "mean"]), "summary_skips_padding": maybe()}
        model = tiny(CLASSIFIERS[1] if is_classifier else xl.XLNetModel, use_mems_train=True, **options)
    else:
        flags = ("pre_lnorm", "untie_r", "window_follows_memory", "zero_init_mems")
        model = tiny(CLASSIFIERS[0] if is_classifier else xl.TransfoXLModel, **{f: maybe() for f in flags}, **options)
    if maybe(0.2):
        inject_adapter_in_model(LoraConfig(init_lora_weights=False), model).eval()
    if maybe(0.2):
        model.train().gradient_checkpointing_enable({"use_reentrant": maybe()})
    segments, detaches = [], maybe(0.8)
    for length in (draw.randint(1, 19), draw.choice([1, draw.randint(2, 19)]), draw.choice([1, draw.randint(2, 19)])):
        inputs = {"input_ids": tokens(batch, length), "detach_mems": detaches}
        if maybe():
            sizes = torch.randint(length + 1, (batch, 1))
            right = torch.arange(length) < sizes
            inputs["attention_mask"] = draw.choice([right, right.flip(1), torch.rand(batch, length) < 0.7])
        if maybe(0.2):
            inputs["mem_len"] = draw.choice([-1, 2, 25])
        if is_xlnet and maybe():
            inputs["token_type_ids"] = torch.randint(3, (batch, length))
        if is_xlnet and maybe():
            inputs["perm_mask"] = torch.rand(batch, length, length) < draw.choice([0.3, 0.95])
        if is_xlnet and not is_classifier and maybe():
            inputs["target_positions"] = torch.randint(-1, length + 1, (batch, draw.choice([1, draw.randint(2, 9)])))
        elif is_xlnet and not is_classifier and maybe():
            inputs["input_q"] = torch.rand(batch, length) < 0.3
        if options.get("attn_type") != "bi" and maybe():
            inputs["resets"] = torch.rand(batch, length) < 0.15
        segments.append(inputs)
    return model, segments


def run(model, segments, attention):
    """The outputs and the `mems` of each segment, and with autograd also the gradients."""
    model.set_attn_implementation(attention)
    assert model.config._attn_implementation == attention
    model.zero_grad()
    outputs, memories = [], [None]
    for inputs in segments:
        output = model(**inputs, mems=memories[-1])
        outputs.append(output[0])
        memories.append(output.mems)
    results = outputs, [(list(mems), mems.attention_mask) for mems in memories[1:]]
    if not torch.is_grad_enabled():
        return results
    sum(output.sin().mean() for output in outputs).backward()
    # The last layer's content stream is not computed if nobody reads it. Its gradients are zero either way.
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return *results, {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}


def check_strided_weights(seed, monkeypatch):
    """Some weights become views: with gaps, transposed, or one row repeated. All matmuls count as large."""
    monkeypatch.setattr(cpu_ops, "LARGE_WEIGHT", 0)
    (model, segments), draw = random_case(seed), random.Random(seed)
    chance = draw.choice([0.03, 0.7])  # With few views, the decoder also meets each kind of weight first.
    for weight in (parameter for parameter in model.parameters() if draw.random() < chance):
        views = [
            torch.stack([weight, -weight], dim=-1)[..., 0],
            torch.cat([-weight, weight], dim=-1)[..., weight.shape[-1] :],
            weight.transpose(0, -1).contiguous().transpose(0, -1),
            weight[:1].expand_as(weight),
        ]
        weight.data = draw.choice(views).detach()
    expected = run(model, segments, "eager")
    torch.testing.assert_close(run(model, segments, "sdpa"), expected, atol=2e-4, rtol=2e-4)  # Equal rows add up.
    with torch.no_grad():
        close(run(model.eval(), segments, "sdpa"), expected[:2], 2e-4)


def check_extreme_values(seed):
    """A huge, infinite or NaN number in the first layer shows in the output as it does on the plain path."""
    draw = random.Random(seed)
    cls, options = draw.choice([(xl.TransfoXLModel, {"untie_r": True}), (xl.XLNetModel, {})])
    torch.manual_seed(seed)
    model, embeds = tiny(cls, n_layer=1, mem_len=draw.choice([1, 16]), **options), torch.randn(1, 4, 24)
    attention, value = next(layers_of(model)[0].children()), draw.choice([torch.inf, -torch.inf, torch.nan, 1e33])
    biases = [attention.r_w_bias, attention.r_r_bias]
    extra = {"token_type_ids": torch.zeros(1, 1, dtype=torch.long)} if cls is xl.XLNetModel and seed % 4 == 0 else {}
    if draw.random() < 0.25:
        embeds *= draw.choice([1e4, 1e16])
    else:
        draw.choice(biases + [attention.r_s_bias] * 2 if extra else biases).data[0, draw.randrange(5)] = value
    segments = [
        {"inputs_embeds": embeds[:, :2]},
        {"inputs_embeds": embeds[:, 2:3]},
        {"inputs_embeds": embeds[:, 3:], **extra},
    ]
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients):
            expected, actual = (run(model, segments, attention)[0] for attention in ("eager", "sdpa"))
        if not (extra and value == 1e33):  # A huge term that all keys share drowns the others only on the plain path.
            torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0, equal_nan=True)


def run_stream(model, segments):
    outputs, mems = [], None
    for segment in segments:
        hidden, mems = model(segment, mems=mems, return_dict=False)
        outputs.append(hidden)
    return outputs
