"""`generate`, scoring and filling blanks."""

import itertools

import pytest
import torch
from helpers import (
    cli_error,
    close,
    padded,
    randomise,
    run_cli,
    saved_with_tokenizer,
    story,
    tiny,
    tokens,
)
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

import transformers_xl as xl
from transformers_xl.inference import scoring
from transformers_xl.modeling.fast import decoder, plan
from transformers_xl.modeling.heads import generation, memory_recorder

MODELS = {
    "xlnet": (xl.XLNetLMHeadModel, {"mem_len": None}),
    "xlnet-window": (xl.XLNetLMHeadModel, {"mem_len": 6, "reuse_len": 2, "bi_data": True}),
    "transfo-xl": (xl.TransfoXLLMHeadModel, {"mem_len": 6}),
    "transfo-xl-empty": (xl.TransfoXLLMHeadModel, {"mem_len": 9, "same_length": False, "zero_init_mems": False}),
    "transfo-xl-no-memory": (xl.TransfoXLLMHeadModel, {"mem_len": 0}),
}
STRATEGIES = [{}, {"num_beams": 3}]


@pytest.fixture(params=MODELS)
def model(request):
    cls, options = MODELS[request.param]
    return tiny(cls, eos_token_id=None, **options)


def generate(model, *args, **options):
    torch.manual_seed(0)
    defaults = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True, "no_repeat_ngram_size": 2}
    return model.generate(*args, **{**defaults, **options})


@pytest.mark.parametrize("strategy", [*STRATEGIES, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_the_cache_changes_nothing(model, strategy):
    ids = tokens(2, 8)
    cached, uncached = (generate(model, ids, use_cache=flag, **strategy) for flag in (True, False))
    assert torch.equal(cached.sequences, uncached.sequences)
    close(cached.logits, uncached.logits)


def test_xlnet_decodes_in_one_factorization_order():
    model = tiny(xl.XLNetLMHeadModel, mem_len=None, eos_token_id=None)
    output = generate(model, tokens(2, 5))
    rank = (torch.arange(17) - 4).clamp(min=0)
    hidden = ((rank[:, None] <= rank) & (rank > 0))[None]
    close(
        torch.stack(output.logits, dim=1),
        model(output.sequences, perm_mask=hidden, target_mapping=torch.eye(17)[None, 5:]).logits,
    )


@pytest.mark.parametrize("mem_len", [0, 6])
def test_transformer_xl_decodes_as_one_pass_reads(mem_len):
    model = tiny(xl.TransfoXLLMHeadModel, mem_len=mem_len, eos_token_id=None)
    output = generate(model, tokens(2, 9))
    close(torch.stack(output.logits, dim=1), model(output.sequences).logits[:, 8:-1])


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_prompts_continue_as_if_alone(model, side, strategy):
    rows, options = [tokens(8), tokens(1), tokens(4)], {"no_repeat_ngram_size": 0, **strategy}
    together = generate(model, **padded(rows, side), **options)
    for index, row in enumerate(rows):
        alone = generate(model, row[None], **options)
        assert torch.equal(together.sequences[index, 8:], alone.sequences[0, len(row) :])
        close(together.logits[-1].unflatten(0, (3, -1))[index], alone.logits[-1])


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize(
    "cls, options", [(xl.TransfoXLLMHeadModel, {}), (xl.XLNetLMHeadModel, {"attn_type": "uni", "mem_len": 99})]
)
@torch.no_grad()
def test_generation_continues_from_mems(cls, options, strategy):
    model, ids, strategy = (
        tiny(cls, eos_token_id=None, **options),
        tokens(2, 11),
        {"no_repeat_ngram_size": 0, **strategy},
    )
    whole, mems = generate(model, ids, **strategy), model(ids[:, :6]).mems
    for given in (mems, list(mems)):
        continued = generate(model, ids[:, 6:], mems=given, **strategy)
        assert torch.equal(continued.sequences, whole.sequences[:, 6:])
        close(continued.logits, whole.logits)


@pytest.mark.parametrize("strategy", [{}, {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0}], ids=str)
@torch.no_grad()
def test_the_returned_mems_hold_all_but_each_row_s_last_token(model, strategy):
    rows, options = [tokens(8), tokens(2), tokens(4)], {"pad_token_id": 1, "suppress_tokens": [1], **strategy}
    inputs = padded(rows, "left")
    first, *others = generate(model, **inputs, **options).sequences[:, 8:].tolist()
    end = next(token for step, token in enumerate(first) if step > 1 and any(row[step] != token for row in others))
    output, ids = generate(model, **inputs, eos_token_id=end, **options), tokens(1, 3)
    lengths = set()
    for index, sequence in enumerate(output.sequences[:, 8:].tolist()):
        added = sequence[: sequence.index(end)] if end in sequence else sequence[:-1]
        lengths.add(len(added))
        mems = None
        for step in (rows[index * 3 // len(output.sequences)], *torch.tensor(added).long()[:, None]):
            mems = model(**model.prepare_inputs_for_generation(step[None], mems)).mems
        close(
            generate(model, ids, mems=output.mems.select_rows([index])).logits, generate(model, ids, mems=mems).logits
        )
    assert len(lengths) > 1


def test_generation_goes_on_from_its_own_mems(model):
    ids, options = tokens(2, 5), {"no_repeat_ngram_size": 0}
    whole, first = generate(model, ids, **options), generate(model, ids, max_new_tokens=5, **options)
    close(
        generate(model, first.sequences[:, -1:], mems=first.mems, max_new_tokens=7, **options).logits, whole.logits[5:]
    )
    randomise(model, 1)  # The returned cache is checked like any other.
    close(*(generate(model, ids, mems=mems).logits for mems in (first.mems, list(first.mems))))


@pytest.mark.parametrize("negative", [None, 3])
@torch.no_grad()
def test_guidance_mixes_two_generations(model, negative):
    ids, against = tokens(2, 5), negative and tokens(2, negative)
    options = {"negative_prompt_ids": against, "output_scores": True, "no_repeat_ngram_size": 0}
    output = generate(model, ids, guidance_scale=2.0, max_new_tokens=4, **options)
    step, mems = ids[:, -1:] if against is None else against, None
    for index, (logits, scores) in enumerate(zip(output.logits, output.scores, strict=True)):
        unconditional = model(**model.prepare_inputs_for_generation(step, mems))
        close(scores, 2 * logits.log_softmax(-1) - unconditional.logits[:, -1].log_softmax(-1))
        step, mems = output.sequences[:, 5 + index, None], unconditional.mems
    with pytest.raises(ValueError, match="beam search"):
        generate(model, ids, guidance_scale=2.0, num_beams=2)


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_a_stop_string_may_span_tokens_and_is_not_found_in_the_prompt(cls, tmp_path):
    folder = saved_with_tokenizer(cls, tmp_path, eos_token_id=None)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompt, script = (
        tokenizer(text, add_special_tokens=False).input_ids for text in ("sold flour", "the town sold flour again")
    )

    def scripted(row, so_far):
        return [script[len(so_far) - len(prompt)]]

    options = {"prefix_allowed_tokens_fn": scripted, "max_new_tokens": len(script), "tokenizer": tokenizer}
    output = model.generate(torch.tensor([prompt]), stop_strings=["never", "ld flour"], **options)
    assert tokenizer.decode(output[0]) == "sold flour the town sold flour"


def test_a_captured_step_decodes_as_a_plain_one(model, monkeypatch):
    """Without a GPU, record the step's operations with `make_fx`. A CUDA graph too replays them on the same tensors."""
    captures = []

    def record_graph(step, device):
        captures.append(step)
        output = step.__self__.output
        graph = make_fx(lambda: (step(), step.__self__.output)[1])()
        step.__self__.output = output
        return lambda: output.copy_(graph())

    inputs = padded([tokens(3), tokens(2)], "left")
    expected = generate(model, **inputs)
    monkeypatch.setattr(decoder, "record_graph", record_graph)
    monkeypatch.setattr(decoder, "STEPS_PER_CAPTURE", 6)
    monkeypatch.setattr(generation, "Generation", lambda model, _: plan.Generation(model, wants_cuda_graph=True))
    actual = generate(model, **inputs, cache_implementation="static")
    close(actual.logits, expected.logits)
    assert len(captures) == 2
    close(*(generate(model, inputs["input_ids"], mems=output.mems).logits for output in (actual, expected)))


def test_a_memory_of_length_0_is_refused(model):
    with pytest.raises(ValueError, match="mem_len cannot be 0"):
        generate(model, tokens(1, 3), mem_len=0)


@pytest.mark.parametrize("strategy", [{}, {"num_beams": 2, "num_return_sequences": 2, "length_penalty": 0.0}], ids=str)
def test_returning_mems_takes_bounded_memory(strategy, monkeypatch):
    model, ids, sizes = tiny(xl.TransfoXLLMHeadModel, mem_len=4, n_layer=1), torch.tensor([[20], [21]]), []

    def only_row_0_ends_early(row, so_far):
        return [0] if row == 0 and len(so_far) >= 12 else [20, 21, 22]

    options = {"max_new_tokens": 60, "prefix_allowed_tokens_fn": only_row_0_ends_early, "no_repeat_ngram_size": 0}
    expected = generate(model, ids, **options, **strategy).mems
    monkeypatch.setattr(memory_recorder, "STEPS_PER_CLEANUP", 3)
    record = memory_recorder.MemoryRecorder.record
    monkeypatch.setattr(
        memory_recorder.MemoryRecorder, "record", lambda self, mems: (record(self, mems), sizes.append(len(self.added)))
    )
    close(list(generate(model, ids, **options, **strategy).mems), list(expected), 0)
    assert len(sizes) == 60 and max(sizes) < 20


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_work_per_token_is_constant_once_the_memory_is_full(cls):
    model, seen = tiny(cls, mem_len=6, eos_token_id=None), set()

    def note(module, args, kwargs, output):
        states = output.mems._states[0]  # Reading mems[0] would make a copy.
        seen.add((kwargs["input_ids"].shape[1], len(states), states.untyped_storage().nbytes()))

    model.register_forward_hook(note, with_kwargs=True)
    assert model.generate(tokens(1, 8), max_new_tokens=300).shape == (1, 308)
    assert len(seen) <= 4 and {length for _, length, _ in seen} == {6}


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_streaming_and_the_command(cls, tmp_path, capsys):
    folder = saved_with_tokenizer(cls, tmp_path, eos_token_id=None)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    streamer = TextIteratorStreamer(tokenizer)
    output = model.generate(**tokenizer("the miller", add_special_tokens=False, return_tensors="pt"), streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(output[0])
    command = ["generate", "--model", folder, "--prompt"]
    assert run_cli(capsys, *command, "the miller", "--no-do-sample", "--max-new-tokens", 20)[
        "text"
    ] == tokenizer.decode(output[0])
    assert "prompt is empty" in cli_error(capsys, *command, "")


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_scores_do_not_depend_on_batches_or_segments(cls, tmp_path, monkeypatch, capsys):
    folder = saved_with_tokenizer(cls, tmp_path, mem_len=200)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    texts = [story(2), "", "the miller", story(1, 1)]
    alone = [xl.score(model, tokenizer, text)[0] for text in texts]
    assert [score.tokens for score in alone] == [len(tokenizer.tokenize(text)) for text in texts]
    with pytest.raises(ValueError, match="at least 1"):
        xl.score(model, tokenizer, texts, batch_size=-1)
    monkeypatch.setattr(scoring, "SEGMENT_LEN", 3)
    for actual, expected in zip(xl.score(model, tokenizer, texts), alone, strict=True):
        assert actual.token_log_probs == pytest.approx(expected.token_log_probs, abs=1e-4)
    assert run_cli(capsys, "score", "--model", folder, "--text", "the miller")["scores"][0][
        "log_prob"
    ] == pytest.approx(alone[2].log_prob, abs=1e-4)


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
@torch.no_grad()
def test_the_scores_of_all_sequences_sum_to_one(cls):
    model = tiny(cls, vocab_size=6, cutoffs=[2])
    windows = torch.tensor([(0, *sequence) for sequence in itertools.product(range(6), repeat=3)])
    losses = model(**scoring.left_to_right_inputs(model.config.model_type, windows)).losses
    assert (-losses.sum(dim=1)).exp().sum().item() == pytest.approx(1, abs=1e-4)


@torch.no_grad()
def test_blanks_are_filled_jointly(tmp_path, capsys):
    folder = saved_with_tokenizer(xl.XLNetLMHeadModel, tmp_path)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    fillings = xl.fill_blanks(model, tokenizer, "_ _ is a city", top_k=3, num_beams=len(tokenizer))

    # Every pair, by brute force: the second blank's distribution for each first token.
    inputs = {
        name: row.repeat(len(tokenizer), 1)
        for name, row in tokenizer("<mask> <mask> is a city", return_tensors="pt").items()
    }
    inputs["input_ids"][:, 0] = torch.arange(len(tokenizer))
    length = inputs["input_ids"].shape[1]
    hidden = torch.zeros(1, length, length)
    hidden[:, :, :2], hidden[:, 1, 0] = 1, 0
    first, second = (
        model(**inputs, perm_mask=hidden, target_mapping=torch.eye(length)[None, :2]).logits.log_softmax(-1).unbind(1)
    )
    assert (second[20] - second[21]).abs().max() > 0.01
    best = (first[0, 9:, None] + second[9:, 9:]).flatten().topk(3)
    assert [filling.log_prob for filling in fillings] == pytest.approx(best.values.tolist(), abs=1e-4)
    assert [filling.token_ids for filling in fillings] == [
        [9 + part for part in divmod(i, len(tokenizer) - 9)] for i in best.indices.tolist()
    ]
    assert run_cli(capsys, "fill", "--model", folder, "--text", "_ _ is a city")["fillings"][0]["text"].endswith(
        "is a city"
    )
    assert "blanks" in cli_error(capsys, "fill", "--model", folder, "--text", "snake_case")
