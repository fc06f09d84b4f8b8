"""The permutation objective: the authors' draws give the authors' masks, and no target leaks."""

import numpy as np
import pytest
import torch
from helpers import REFERENCE, case_json, story, tiny
from transformers import Trainer, TrainingArguments

import transformers_xl as xl
from transformers_xl.language import permutation

ARRAYS, SETTINGS = np.load(REFERENCE / "xlnet-permutation/expected.npz"), case_json("xlnet-permutation")
TOKENIZER = xl.XLNetTokenizer(REFERENCE / "spiece.model")


class Replay:
    """A random generator that returns recorded draws."""

    def __init__(self, draws):
        self.draws = iter(draws)

    def choice(self, *_, **__):
        kind, span = next(self.draws)
        assert kind == 0
        return span - 1

    def integers(self, limit):
        kind, value = next(self.draws)
        assert kind in (1, 2) and value < limit
        return value

    def permutation(self, size):
        return next(self.draws)[:size]


@pytest.mark.parametrize("case", range(7))
def test_masks_for_the_recorded_orders(case):
    inputs, index = ARRAYS[f"perm{case}_inputs"], ARRAYS[f"perm{case}_index"]
    ranks = permutation.sample_ranks(len(inputs), SETTINGS["perm"][case]["perm_size"], Replay([index]))
    is_separator = np.isin(inputs, [3, 4])
    is_target = ARRAYS[f"perm{case}_is_masked"].astype(bool) & ~is_separator
    assert (ranks == index).all() and (is_target == ARRAYS[f"perm{case}_target_mask"]).all()
    assert (permutation.permutation_mask(ranks, is_target, is_separator) == ARRAYS[f"perm{case}_perm_mask"]).all()


@pytest.mark.parametrize("case", range(7))
def test_spans_for_the_recorded_draws(case):
    settings, draws = SETTINGS["mask"][case], Replay(ARRAYS[f"mask{case}_draws"])
    starts_word, direction = (
        xl.PermutationCollator(TOKENIZER)._starts_word[ARRAYS[f"mask{case}_seg"]],
        -1 if settings["reverse"] else 1,
    )
    assert (starts_word == ARRAYS[f"mask{case}_is_start_piece"]).all()
    context = settings["mask_alpha"] / settings["mask_beta"]
    chosen = permutation.sample_spans(starts_word[::direction], settings["goal_num_predict"], draws, context, 5)
    assert (chosen[::direction] == ARRAYS[f"mask{case}_mask"]).all() and next(draws.draws, None) is None


@pytest.mark.parametrize("case", range(3))
def test_whole_batches_for_the_recorded_draws(case, monkeypatch):
    settings = SETTINGS["example"][case]
    reuse = settings["reuse_len"]
    collator = xl.PermutationCollator(TOKENIZER, settings["num_predict"], settings["perm_size"], reuse)
    for step in range(3):
        given = {
            key.removeprefix(f"example{case}_"): ARRAYS[key][step]
            for key in ARRAYS
            if key.startswith(f"example{case}_")
        }
        rows = zip(given["record_input"], given["record_is_masked"].astype(bool), strict=True)
        spans = iter([part for ids, m in rows for part in (m[:reuse], m[reuse:][~np.isin(ids[reuse:], [3, 4])])])
        orders = Replay(
            [order for pair in zip(given["index_first"], given["index_second"], strict=True) for order in pair]
        )
        orders.choice = min  # The original may leave a row without a target, where we add one.
        monkeypatch.setattr(permutation, "sample_spans", lambda *_, spans=spans: next(spans))
        monkeypatch.setattr(np.random, "default_rng", lambda _, orders=orders: orders)
        batch = {name: value.numpy() for name, value in collator(list(given["record_input"])).items()}
        has_target = given["input_q"].any(axis=1)
        batch, given = ({name: rows[has_target] for name, rows in arrays.items()} for arrays in (batch, given))
        counted = given["target_mask"].astype(bool)
        assert (batch["input_ids"] == given["input_k"]).all() and (batch["perm_mask"] == given["perm_mask"]).all()
        assert (batch["target_mapping"].sum(axis=1) == given["input_q"]).all()
        assert (batch["labels"][batch["labels"] >= 0] == given["target"][counted]).all()


@pytest.mark.parametrize("seed", range(6))
def test_no_target_sees_itself_or_a_later_one_through_layers_or_memory(seed, tmp_path):
    (tmp_path / "text").write_text(story(60, seed))
    collator = xl.PermutationCollator(TOKENIZER, num_predict=8, perm_size=[None, 3][seed % 2], reuse_len=9)
    streams = xl.Streams(
        xl.Corpus.from_file(tmp_path / "text", TOKENIZER), xl.PermutationObjective(collator, 21, seed < 3), 2, seed=seed
    )
    model = tiny(xl.XLNetModel, vocab_size=len(TOKENIZER), n_layer=4, mem_len=20).double()

    def run(batch, ids, mems):
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "lane", "restart")}
        return model(**{**inputs, "input_ids": ids}, mems=mems)

    mems = None
    for step in range(3):
        batch = streams[step]
        ids, positions, output = (
            batch["input_ids"],
            batch["target_mapping"].argmax(dim=-1),
            run(batch, batch["input_ids"], mems),
        )
        # What the next example predicts is in this one's second part, which must not reach the memory.
        other_second_part = torch.cat([ids[:, :9], ids[:, 9:] + 1], dim=1).clamp(max=len(TOKENIZER) - 1)
        assert torch.equal(torch.stack(run(batch, other_second_part, mems).mems), torch.stack(output.mems))
        for row in range(2):
            moved = []
            for position in positions[row]:
                changed = ids.clone()
                changed[row, position] = 1
                moved.append((run(batch, changed, mems)[0][row] != output[0][row]).any(dim=-1))
            # A strict total order: the first target moves 7 others, and the last none, with no pair moving each other.
            moves = torch.stack(moved)
            assert sorted(moves.sum(dim=1).tolist()) == list(range(8)) and not (moves & moves.T).any()
        mems = output.mems


def test_examples_follow_their_streams(tmp_path):
    (tmp_path / "text").write_text(story(300))
    corpus = xl.Corpus.from_file(tmp_path / "text", TOKENIZER)
    streams = xl.Streams(
        corpus, xl.PermutationObjective(xl.PermutationCollator(TOKENIZER, reuse_len=8), 40, bi_data=True), 2
    )
    ids, text = torch.stack([streams[step]["input_ids"] for step in range(len(streams))], dim=1), corpus[:].tolist()
    assert ids[0, :, :8].flatten().tolist() == text[: 8 * len(streams)]
    assert ids[1, :, :8].flatten().tolist() == text[::-1][: 8 * len(streams)]
    follows = [
        [t for t in row.tolist() if t not in (3, 4)] == text[8 * step : 8 * step + 37]
        for step, row in enumerate(ids[0])
    ]
    assert 0.4 < np.mean(follows) < 0.6 and (ids[..., -2:] == torch.tensor([4, 3])).all()
    assert text.count(7) == story(300).count("\n\n")


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_collator_takes_any_rows_in_the_plain_trainer(side, tmp_path):
    tokenizer = xl.XLNetTokenizer(REFERENCE / "spiece.model", padding_side=side)
    rows = [tokenizer(text) for text in ("the", "the mill stands", story(3))] + [
        tokenizer("a", padding="max_length", max_length=9)
    ]
    collator = xl.PermutationCollator(tokenizer)
    batch, padded = collator(rows), tokenizer.pad(rows, return_tensors="pt")
    assert torch.equal(batch["input_ids"], padded["input_ids"]) and torch.equal(
        batch["attention_mask"], padded["attention_mask"]
    )
    counted = batch["labels"] != -100
    assert counted.any(dim=1).all() and batch["target_mapping"].shape[1] == counted.sum(dim=1).max()
    assert torch.equal(
        (batch["target_mapping"] @ batch["input_ids"][..., None].float())[..., 0][counted].long(),
        batch["labels"][counted],
    )
    assert (batch["labels"][counted] > 8).all() and batch["perm_mask"].mT[batch["attention_mask"] == 0].all()

    model = xl.XLNetLMHeadModel(xl.XLNetConfig(vocab_size=len(tokenizer), d_model=16, n_head=2, n_layer=1, d_inner=16))
    arguments = TrainingArguments(tmp_path, max_steps=30, learning_rate=2e-2, save_strategy="no", use_cpu=True)
    assert Trainer(model, arguments, collator, rows).train().training_loss < np.log(len(tokenizer)) - 1
