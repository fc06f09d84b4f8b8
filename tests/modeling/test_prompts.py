"""Using a model as it was trained: long prompts in segments, a second turn, and scores."""

import copy
import io

import pytest
import torch
from helpers import cli_error, close, padded, run_cli, saved_with_tokenizer, story, tiny, tokens
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

import transformers_xl as xl
from transformers_xl.inference import scoring

TRAINED = {"tgt_len": 4, "mem_len": 4, "same_length": False, "zero_init_mems": False}
TESTED = {"tgt_len": 3, "mem_len": 7, "clamp_len": 5}
CAUSAL = {
    "transfo-xl": (xl.TransfoXLLMHeadModel, {"mem_len": 6}),
    "xlnet": (xl.XLNetLMHeadModel, {"attn_type": "uni", "mem_len": 99}),
}


def generate(model, *args, **options):
    defaults = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(*args, **defaults | options)


@pytest.fixture(params=CAUSAL)
def causal(request):
    """A model whose results do not depend on how its input is cut."""
    cls, options = CAUSAL[request.param]
    return tiny(cls, eos_token_id=None, **options)


@torch.no_grad()
def by_hand(model, prompt, added, segment_len):
    """The logits [steps, V] that follow a prompt that is read in segments, and then each of the added tokens."""
    logits, mems = [], None
    for part in (*prompt.split(segment_len), *added[:-1, None]):
        is_xlnet = model.config.model_type == "xlnet"
        output = model(part[None], mems=mems, **{"target_positions": torch.tensor([[len(part)]])} if is_xlnet else {})
        logits.append(output.logits[0, -1])
        mems = output.mems
    return torch.stack(logits[-len(added) :])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "cls, saved, given, used",
    [
        (xl.TransfoXLLMHeadModel, TRAINED, {}, {}),
        (xl.TransfoXLLMHeadModel, TRAINED | {"evaluation": TESTED}, {}, TESTED),
        (xl.TransfoXLLMHeadModel, TRAINED | {"evaluation": {"same_length": True}}, {}, {"same_length": True}),
        (xl.TransfoXLLMHeadModel, TRAINED | {"evaluation": TESTED}, {"mem_len": 2}, TESTED | {"mem_len": 2}),
        (xl.TransfoXLLMHeadModel, TRAINED | {"tgt_len": None, "segment_len": 6}, {}, {"tgt_len": 6}),
        (xl.TransfoXLLMHeadModel, TRAINED, {"prefill_chunk_size": 7}, {"tgt_len": 7}),
        (xl.TransfoXLLMHeadModel, TRAINED, {"segment_len": -1}, {"tgt_len": 99}),
        (xl.XLNetLMHeadModel, {"attn_type": "uni", "mem_len": 4, "segment_len": 5}, {}, {"tgt_len": 5}),
        (xl.XLNetLMHeadModel, {"mem_len": 4}, {"prefill_chunk_size": 5}, {"tgt_len": 5}),
    ],
)
def test_prompts_are_read_in_the_recorded_lengths(cls, saved, given, used, side):
    model, rows = tiny(cls, eos_token_id=None, **saved), [tokens(22), tokens(3), tokens(10), tokens(13)]
    plain, before = tiny(cls, **saved | used | {"segment_len": None}), model.config.to_dict()
    output = generate(model, **padded(rows, side), **given)
    for index, row in enumerate(rows):
        expected = by_hand(plain, row, output.sequences[index, 22:], plain.config.tgt_len)
        close(torch.stack(output.logits)[:, index], expected)
    assert model.config.to_dict() == before


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"guidance_scale": 2.0}], ids=str)
def test_prefill_chunks_change_nothing_within_the_memory(causal, options):
    batch = padded([tokens(11), tokens(4)], "left")
    expected = generate(causal, **batch, **options)
    for size in (1, 4, 50):
        close(generate(causal, **batch, **options, prefill_chunk_size=size).logits, expected.logits)
    embeds = causal.get_input_embeddings()(batch["input_ids"][:1])
    close(generate(causal, inputs_embeds=embeds, prefill_chunk_size=3).logits[0][0], expected.logits[0][0])
    with pytest.raises(ValueError, match="prefill_chunk_size must be at least 1"):
        generate(causal, **batch, prefill_chunk_size=0)


def test_a_model_without_memory_sees_one_segment():
    model, rows = tiny(xl.TransfoXLLMHeadModel, mem_len=0, tgt_len=6, n_layer=1), [tokens(20), tokens(2)]
    output = generate(model, **padded(rows, "left"), eos_token_id=None, max_new_tokens=7)
    for index, row in enumerate(rows):
        text = output.sequences[index, 20 - len(row) :]
        for step in range(7):
            close(output.logits[step][index], model(text[None, : len(row) + step][:, -6:]).logits[0, -1])


def test_a_length_given_on_loading_replaces_the_recorded_one(tmp_path):
    tiny(xl.TransfoXLLMHeadModel, **TRAINED, evaluation=TESTED).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, mem_len=11)
    assert len(generate(model, tokens(1, 20)).mems[0]) == 11 and model.config.evaluation["tgt_len"] == 3


@pytest.mark.parametrize("name", ["past_key_values", "mems"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "length_penalty": 0.0}, {"prefill_chunk_size": 2}], ids=str)
def test_a_second_turn_reads_only_what_is_new(causal, name, options):
    batch, options = padded([tokens(7), tokens(3)], "left"), options | {"pad_token_id": 1, "suppress_tokens": [1]}
    end = generate(causal, **batch, **options).sequences[0, 8].item()  # So that a row ends early.
    first = generate(causal, **batch, **options, eos_token_id=end, no_repeat_ngram_size=2)
    reply = padded([tokens(2), tokens(5)], "right")
    ids = torch.cat([first.sequences, reply["input_ids"]], dim=1)
    mask = torch.cat([batch["attention_mask"], first.sequences[:, 7:] != 1, reply["attention_mask"]], dim=1)
    expected, lengths = generate(causal, ids, attention_mask=mask, **options), []
    causal.register_forward_pre_hook(
        lambda _, a, kwargs: lengths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    second = generate(causal, ids, attention_mask=mask, **{name: first.past_key_values}, **options)
    assert torch.equal(second.sequences, expected.sequences) and lengths[0] == 6
    close(second.logits, expected.logits)


def test_turns_go_on_from_copies_rows_and_new_tokens_alone(causal):
    output = generate(causal, tokens(2, 5))
    for _ in range(2):
        ids, cache = torch.cat([output.sequences, tokens(2, 3)], dim=1), output.past_key_values
        expected, file = generate(causal, ids).logits, io.BytesIO()
        torch.save(cache, file)
        file.seek(0)
        for same in (copy.deepcopy(cache), cache.to(torch.float64).to(torch.float32), torch.load(file), cache):
            output = generate(causal, ids, past_key_values=same)
            close(output.logits, expected)
        close(generate(causal, ids[1:], mems=cache.select_rows([1])).logits[-1], expected[-1][1:])
        close(
            generate(causal, ids[:, -4:], attention_mask=torch.ones_like(ids), past_key_values=cache).logits, expected
        )


def test_a_cache_of_another_text_is_refused(causal):
    first = generate(causal, tokens(1, 5))
    for ids, options, message in (
        (tokens(1, 12), {}, "must begin with its output"),
        (first.sequences[:, -1:], {}, "must begin with its output"),
        (first.sequences[:, :-1], {}, "at least one token"),
        (first.sequences, {"mems": first.mems}, "only one of"),
    ):
        with pytest.raises(ValueError, match=message):
            generate(causal, ids, past_key_values=first.past_key_values, **options)


def test_score_and_the_pipelines_read_as_evaluate_does(tmp_path):
    folder = saved_with_tokenizer(xl.TransfoXLLMHeadModel, tmp_path, **TRAINED, evaluation=TESTED, eos_token_id=None)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    text = " ".join(story(6).split())
    ids = torch.tensor(tokenizer(text, add_special_tokens=False).input_ids)
    (tmp_path / "text.txt").write_text(f"\n{text}\n")
    scores = xl.score(model, tokenizer, [f"{text} <eos>", "the miller"])[0]
    assert -scores.log_prob / scores.tokens == pytest.approx(
        xl.evaluate_file(folder, tmp_path / "text.txt")["loss"], abs=1e-5
    )

    plain = AutoModelForCausalLM.from_pretrained(folder, **TESTED)
    writer = pipeline("text-generation", folder, do_sample=False, max_new_tokens=9)
    added = torch.tensor(writer(text, return_tensors=True)[0]["generated_token_ids"][len(ids) :])
    assert torch.equal(by_hand(plain, ids, added, 3).argmax(dim=-1), added)

    body, states, mems = AutoModel.from_pretrained(folder, **TESTED), [], None
    for part in torch.tensor(tokenizer(text).input_ids).split(3):
        last, mems = body(part[None], mems, return_dict=False)
        states.append(last)
    features = pipeline("feature-extraction", folder)([text, "the miller"], batch_size=2)[0]
    close(torch.tensor(features), torch.cat(states, dim=1))


@torch.no_grad()
def test_bidirectional_scores_are_those_of_transformers_with_one_token_hidden(tmp_path, capsys, monkeypatch):
    from transformers import XLNetLMHeadModel

    folder = saved_with_tokenizer(xl.XLNetLMHeadModel, tmp_path / "xlnet")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    stock, texts = XLNetLMHeadModel.from_pretrained(folder), ["the miller sold flour", "", "a book"]
    scores = xl.score(model, tokenizer, texts, batch_size=3, bidirectional=True)
    for text, found in zip(texts, scores, strict=True):
        ids, expected = torch.tensor([tokenizer(text, add_special_tokens=False).input_ids]), []
        for position, one_hot in enumerate(torch.eye(ids.shape[1])):
            hidden = one_hot.expand(1, len(one_hot), -1)
            logits = stock(ids, perm_mask=hidden, target_mapping=one_hot[None, None]).logits
            expected.append(logits[0, 0].log_softmax(dim=-1)[ids[0, position]].item())
        assert found.token_log_probs == pytest.approx(expected, abs=1e-4)
    command = ["score", "--bidirectional", "--text", texts[0], "--model"]
    row = run_cli(capsys, *command, folder)["scores"][0]
    assert row["token_log_probs"] == pytest.approx(scores[0].token_log_probs, abs=1e-4)
    assert "left to right" in cli_error(
        capsys, *command, saved_with_tokenizer(xl.TransfoXLLMHeadModel, tmp_path / "causal")
    )
    monkeypatch.setattr(scoring, "MAX_TOKENS", 2)
    assert "limit" in cli_error(capsys, *command, folder)
