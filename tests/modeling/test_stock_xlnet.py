"""Our XLNet against transformers' own, wherever that is right."""

import pytest
import torch
import transformers
from helpers import VOCAB, XLNET, close, randomise, shared, tokens
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForQuestionAnswering, AutoTokenizer

import transformers_xl as xl

CLASSES = [
    "XLNetModel",
    "XLNetLMHeadModel",
    "XLNetForSequenceClassification",
    "XLNetForTokenClassification",
    "XLNetForMultipleChoice",
    "XLNetForQuestionAnsweringSimple",
    "XLNetForQuestionAnswering",
]
B, T, M = 4, 11, 6


def pair(name, folder, attention="sdpa", **options):
    stock = randomise(getattr(transformers, name)(transformers.XLNetConfig(**{**XLNET, **options})))
    stock.save_pretrained(folder)
    ours, info = getattr(xl, name).from_pretrained(folder, output_loading_info=True, attn_implementation=attention)
    assert not any(info.values())
    return ours, stock


def inputs_for(name, padding, memory):
    inputs = {"input_ids": tokens(B, T), "token_type_ids": torch.randint(3, (B, T))}
    mask = torch.arange(T) >= torch.tensor([0, 3, 1, 4])[:, None] * padding
    if padding:
        inputs["attention_mask"] = mask.float()
    if memory:
        inputs["mems"] = [torch.randn(M, B, 24) for _ in range(3)]
    positions = {"start_positions": torch.randint(4, T, (B,)), "end_positions": torch.randint(4, T, (B,))}
    if name == "XLNetLMHeadModel":
        rank = torch.rand(B, T).masked_fill(torch.arange(T) == 4, -1)
        inputs["perm_mask"] = (rank[:, :, None] <= rank[:, None, :]).float()
        inputs |= {"target_mapping": torch.eye(T)[[9, 5, 7]].expand(B, -1, -1), "labels": tokens(B, 3)}
    elif name == "XLNetForSequenceClassification":
        inputs["labels"] = torch.randint(2, (B,))
    elif name == "XLNetForTokenClassification":
        inputs["labels"] = torch.randint(2, (B, T)).masked_fill(~mask, -100)
    elif name == "XLNetForMultipleChoice":
        inputs = {key: value if key == "mems" else value.view(2, 2, T) for key, value in inputs.items()}
        inputs["labels"] = torch.tensor([1, 0])
    elif name == "XLNetForQuestionAnsweringSimple" and not padding:  # Stock lets padding into this loss.
        inputs |= positions
    elif name == "XLNetForQuestionAnswering":
        inputs |= positions | {"p_mask": (~mask).float(), "is_impossible": torch.tensor([0.0, 1, 0, 1])}
        inputs["cls_index"] = torch.full((B,), T - 1)
    return inputs


def backward(output):
    first = output[0]
    (first * torch.linspace(1, 2, first.numel()).view(first.shape)).mean().backward()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("padding, memory", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("name", CLASSES)
def test_outputs_and_gradients(name, padding, memory, attention, tmp_path):
    ours, stock = pair(name, tmp_path, attention)
    inputs = inputs_for(name, padding, memory)
    actual, expected = ours(**inputs), stock(**inputs)
    with torch.no_grad():
        inferred = ours(**inputs)
    for key in expected.keys() - {"mems"}:
        close(actual[key], expected[key])
        close(inferred[key], expected[key])
    real = inputs.get("attention_mask", torch.ones(B, T + M * memory)).view(B, -1).T.bool()[-16:]
    close(torch.stack(inferred.mems)[:, real], torch.stack(expected.mems)[:, real])

    backward(actual), backward(expected)
    assert [key for key, _ in ours.named_parameters()] == [key for key, _ in stock.named_parameters()]
    close(*({key: p.grad for key, p in model.named_parameters()} for model in (ours, stock)))


@pytest.mark.parametrize(
    "options",
    [
        {"bi_data": True, "clamp_len": 4},
        {"attn_type": "uni"},
        {"attn_type": "uni", "same_length": True},
        {"reuse_len": 4, "mem_len": 7},
        {"mem_len": None, "ff_activation": "relu"},
    ],
    ids=str,
)
@torch.no_grad()
def test_options_over_three_segments(options, tmp_path):
    ours, stock = pair("XLNetModel", tmp_path, **options)
    our_mems = stock_mems = None
    for _ in range(3):
        ids = tokens(B, T)
        actual, expected = ours(ids, mems=our_mems), stock(ids, mems=stock_mems)
        our_mems, stock_mems = actual.mems, expected.mems
        close(actual.last_hidden_state, expected.last_hidden_state)
        close(torch.stack(our_mems), torch.stack(stock_mems))


@pytest.mark.parametrize("summary_type", ["last", "first", "mean", "cls_index"])
def test_summaries(summary_type, tmp_path):
    ours, stock = pair("XLNetForSequenceClassification", tmp_path, summary_type=summary_type)
    ids = tokens(B, T)
    close(ours(ids).logits, stock(ids).logits)


def test_hidden_states_attentions_and_tuples(tmp_path):
    ours, stock = pair("XLNetModel", tmp_path)
    inputs = inputs_for("XLNetModel", True, False) | {"output_hidden_states": True, "output_attentions": True}
    actual, expected = ours(**inputs, return_dict=False), stock(**inputs, return_dict=False)
    marked = [states * inputs["attention_mask"].T[..., None] for states in expected[1]]
    close((actual[0], list(actual[1]), *actual[2:]), (expected[0], marked, *expected[2:]))
    two_streams = inputs_for("XLNetLMHeadModel", True, False) | {"output_hidden_states": True}
    del two_streams["labels"]
    close(ours(**two_streams).hidden_states, stock(**two_streams).hidden_states)


def test_beams_are_stock_s_as_log_probabilities_in_start_major_order(tmp_path):
    ours, stock = pair("XLNetForQuestionAnswering", tmp_path, start_n_top=4, end_n_top=3)
    ids = tokens(B, T)
    actual, expected = ours(ids), stock(ids)
    close(actual.start_top_log_probs.exp(), expected.start_top_log_probs)
    close(actual.end_top_log_probs.exp().view(B, 4, 3), expected.end_top_log_probs.view(B, 3, 4).mT)
    assert torch.equal(actual.end_top_index.view(B, 4, 3), expected.end_top_index.view(B, 3, 4).mT)
    close(actual.cls_logits, expected.cls_logits)


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("name", CLASSES)
def test_our_folder_is_the_stock_folder(name, loaded, tmp_path):
    ours, stock = pair(name, tmp_path / "stock")
    if not loaded:
        ours = getattr(xl, name)(xl.XLNetConfig(**XLNET))
        ours.load_state_dict(stock.state_dict())
    ours.save_pretrained(tmp_path / "ours")
    close(load_file(tmp_path / "ours/model.safetensors"), load_file(tmp_path / "stock/model.safetensors"), 0)
    _, info = getattr(transformers, name).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(info.values())


def test_a_head_is_added_to_and_taken_from_a_base_model(tmp_path):
    _, stock = pair("XLNetModel", tmp_path / "base")
    classifier = xl.XLNetForSequenceClassification.from_pretrained(tmp_path / "base")
    assert 0.01 < classifier.logits_proj.weight.std() < 0.03
    classifier.save_pretrained(tmp_path / "head")
    ids = tokens(B, T)
    close(AutoModel.from_pretrained(tmp_path / "head")(ids)[0], stock(ids)[0])


@pytest.mark.parametrize("name", ["XLNetForQuestionAnswering", "XLNetForQuestionAnsweringSimple"])
def test_the_auto_class_loads_the_saved_question_answering_head(name, tmp_path):
    pair(name, tmp_path)
    model, info = AutoModelForQuestionAnswering.from_pretrained(tmp_path, output_loading_info=True)
    assert type(model) is getattr(xl, name) and not any(info.values())


def test_xlnet_can_be_given_back(tmp_path):
    pair("XLNetModel", tmp_path)
    assert type(AutoModel.from_config(transformers.XLNetConfig(**XLNET))) is xl.XLNetModel
    xl.restore_stock_xlnet()
    try:
        assert type(AutoModel.from_pretrained(tmp_path)) is transformers.XLNetModel
        assert type(AutoConfig.for_model("transfo-xl", vocab_size=VOCAB)) is xl.TransfoXLConfig
    finally:
        xl.register()
    assert type(AutoModel.from_pretrained(tmp_path)) is xl.XLNetModel


@pytest.mark.parametrize(
    "name, parameters",
    [
        ("xlnet-base-cased", 116_718_336),
        ("chinese-xlnet-base", 116_718_336),
        ("xlnet-classifier-v4", 116_718_336),
        ("xlnet-classifier-v5", 116_718_336),
        ("transfo-xl-wt103", 283_885_936),
    ],
)
def test_real_configs(name, parameters):
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(shared(f"hub-configs/{name}")))
    assert type(model).__module__.startswith("transformers_xl") and model.num_parameters() == parameters


def test_real_chinese_vocabulary():
    tokenizer = AutoTokenizer.from_pretrained(shared("hub-configs/chinese-xlnet-base"))
    assert type(tokenizer) is xl.XLNetTokenizer and len(tokenizer) == 32000
    assert tokenizer.decode(tokenizer("今天天气很好")["input_ids"]) == "今天天气很好<sep><cls>"
