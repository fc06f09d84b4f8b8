"""Work is divided by tokens, and input past a limit is refused. `benchmarks/growth.py` measures the growth itself."""

import random

import pytest
import torch
from helpers import cli_error, close, run_cli, saved_with_tokenizer, story, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformers_xl as xl
from transformers_xl.inference import batching, scoring
from transformers_xl.inference.batching import FREE_PADDING, ROW_TOKENS, chunks, token_batches


@pytest.fixture(scope="module")
def xlnet(tmp_path_factory):
    return saved_with_tokenizer(xl.XLNetLMHeadModel, tmp_path_factory.mktemp("xlnet"), n_layer=1)


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_each_row_once_within_their_tokens(seed):
    draw = random.Random(seed)
    lengths, batch_size = [int(20_000 ** draw.random()) for _ in range(draw.randint(0, 90))], draw.randint(1, 20)
    batches = list(token_batches(lengths, batch_size))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        own = [lengths[index] for index in batch]
        assert len(own) == 1 or len(own) * max(own) <= batch_size * ROW_TOKENS
        assert len(own) <= batch_size and max(own) <= 2 * min(own) + FREE_PADDING


def test_chunks_end_at_their_size():
    rows = ["x" * (batching.CHUNK_CHARACTERS // 3 + 1)] * 7
    assert list(map(len, chunks(rows, len))) == [3, 3, 1]


def test_a_long_text_pads_no_short_one_and_the_softmax_is_taken_in_parts(xlnet, monkeypatch):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(xlnet), AutoTokenizer.from_pretrained(xlnet)
    texts, shapes, softmax_rows = [story(150), *["the miller"] * 15], [], []
    expected = [xl.score(model, tokenizer, text)[0].token_log_probs for text in texts]
    monkeypatch.setattr(scoring, "MAX_LOGITS", 1)
    model.transformer.word_embedding.register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    model.lm_loss.register_forward_hook(lambda _, states, __: softmax_rows.append(len(states[0])))
    scores = xl.score(model, tokenizer, texts)
    assert sum(shape.numel() for shape in shapes) == sum(score.tokens for score in scores)
    assert max(softmax_rows) == scoring.MIN_POSITIONS
    for score, alone in zip(scores, expected, strict=True):
        close(torch.tensor(score.token_log_probs), torch.tensor(alone))


def test_fill_returns_the_users_own_text(xlnet, capsys):
    for filling in run_cli(capsys, "fill", "--model", xlnet, "--text", "Café  in 北京 is _ !")["fillings"]:
        assert filling["text"].startswith("Café  in 北京 is") and filling["text"].endswith(" !")


@pytest.mark.parametrize(
    "line, message",
    [
        (["fill", "--text", "the miller " * 15_000 + "_"], "the limit is 4,096"),
        (["fill", "--text", "the _", "--top-k", 100_000], "at most 1,024"),
        (["generate", "--prompt", "the", "--num-beams", 100_000], "the limit is 1,024"),
        (["score", "--text", "the miller " * 15_000, "--bidirectional"], "is 4,096"),
        (["evaluate", "--file", "text.txt", "--mem-len", 10**9], "the limit is"),
    ],
    ids=["fill", "top-k", "beams", "bidirectional", "mem-len"],
)
@pytest.mark.usefixtures("in_a_folder_with_data")
def test_a_command_states_its_limit(line, message, xlnet, capsys):
    assert message in cli_error(capsys, *line, "--model", xlnet)


@pytest.mark.parametrize("field", ["num_labels", "mem_len", "n_layer"])
@pytest.mark.parametrize("cls", [xl.XLNetModel, xl.TransfoXLModel])
def test_a_config_states_its_limit(cls, field):
    with pytest.raises(Exception, match=f"{field} is 100,000,000, and the limit is"):
        tiny(cls, **{field: 10**8})


@pytest.mark.usefixtures("in_a_folder_with_data")
def test_too_many_labels_are_refused(xlnet, capsys):
    labels = ",".join(["coal", "other", *map(str, range(9999))])
    data = "--task", "classification", "--train-file", "rows.csv", "--output-dir", "out"
    assert "10,000" in cli_error(capsys, "finetune", "--model", xlnet, *data, "--labels", labels)
