"""XLNet refuses labels that it can see, and trains on every honest batch."""

import pytest
import torch
from helpers import REFERENCE, story, tiny, tokens
from transformers import DataCollatorForLanguageModeling, DataCollatorForPermutationLanguageModeling

import transformers_xl as xl

LENGTH = 6


def batches(ids):
    """Each with whether it leaks."""
    everywhere = {"target_positions": torch.arange(LENGTH).expand(2, -1), "labels": ids}
    ahead, nothing = torch.ones(1, LENGTH, LENGTH).triu(), torch.zeros(1, LENGTH, LENGTH)
    next_tokens = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    one_unchanged = torch.full_like(ids, -100).index_copy(1, torch.tensor([2]), ids[:, 2:3])
    mask = (torch.arange(LENGTH) < 4).expand(2, -1)
    return [
        ({"labels": ids}, True),
        ({"labels": ids, "attention_mask": mask}, True),
        ({"labels": ids.masked_fill(torch.arange(LENGTH) < 5, -100)}, True),  # The prompts are left out.
        ({"labels": next_tokens}, True),
        ({"labels": ids, "perm_mask": ahead}, True),  # The content stream always sees its own token.
        (everywhere, True),
        (everywhere | {"perm_mask": ahead.triu(1)}, True),
        (everywhere | {"perm_mask": torch.eye(LENGTH)[None]}, True),  # By way of the other positions.
        ({"labels": ids, "target_mapping": torch.eye(LENGTH)[None], "perm_mask": nothing}, True),
        ({"labels": ids, "input_q": torch.ones_like(ids), "perm_mask": nothing}, True),
        (everywhere | {"perm_mask": ahead}, False),
        ({"labels": next_tokens, "perm_mask": ahead}, False),
        ({"labels": one_unchanged}, False),
        ({"labels": ids[:, :1], "target_positions": torch.full((2, 1), LENGTH)}, False),
        ({"labels": ids[:, 5:], "target_positions": torch.full((2, 1), 5), "attention_mask": mask}, False),
    ]


@pytest.mark.parametrize("case", range(15))
def test_visible_labels_are_refused(case):
    model, ids = tiny(xl.XLNetLMHeadModel), tokens(2, LENGTH)
    inputs, leaks = batches(ids)[case]
    if leaks:
        with pytest.raises(ValueError, match="can see the tokens.*PermutationCollator"):
            model(ids, **inputs)
    else:
        assert model(ids, **inputs).loss > 1


def test_a_causal_xlnet_needs_shifted_labels():
    model, ids = tiny(xl.XLNetLMHeadModel, attn_type="uni"), tokens(2, 9)
    assert model(ids[:, :-1], labels=ids[:, 1:]).loss > 1
    with pytest.raises(ValueError, match="can see the tokens"):
        model(ids, labels=ids)


def test_a_compiled_model_refuses_them_too():
    model, ids = torch.compile(tiny(xl.XLNetLMHeadModel, n_layer=1), backend="aot_eager", fullgraph=True), tokens(2, 6)
    assert model(ids, labels=tokens(2, 6)).loss > 1
    with pytest.raises(RuntimeError, match="can see the tokens"):
        model(ids, labels=ids)


@pytest.mark.parametrize(
    "collator", [DataCollatorForLanguageModeling, DataCollatorForPermutationLanguageModeling, xl.PermutationCollator]
)
@torch.no_grad()
def test_the_collators_batches_pass(collator):
    tokenizer = xl.XLNetTokenizer(REFERENCE / "spiece.model")
    model, collate = tiny(xl.XLNetLMHeadModel, vocab_size=len(tokenizer), n_layer=2), collator(tokenizer)
    for line in filter(None, story(200).splitlines()):
        batch = collate([tokenizer(line, truncation=True, max_length=8, padding="max_length")["input_ids"]])
        assert model(**batch).loss.isfinite()


def test_a_loss_of_the_caller_s_gets_a_warning():
    with pytest.warns(UserWarning, match="masked out of the input"):
        tiny(xl.XLNetLMHeadModel).train()(tokens(2, 5))
