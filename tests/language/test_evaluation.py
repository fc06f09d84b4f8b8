"""`evaluate --top-k`."""

import numpy as np
import pytest
import torch
from helpers import VOCAB, cli_error, close, run_cli, tiny, tokens
from rows_of_ids import ROWS, write_rows

import transformers_xl as xl
from transformers_xl.inference import ranking, scoring

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
PLAIN = {"cutoffs": [], "div_val": 1}


def by_sorting(logits, targets, top_k):
    ranks = 1.0 + (logits.argsort(dim=1, descending=True) == targets[:, None]).nonzero()[:, 1]
    gains = {"recall": ranks * 0 + 1, "mrr": 1 / ranks, "ndcg": 1 / (1 + ranks).log2()}
    return {f"{name}_at_{top_k}": (gain * (ranks <= top_k)).mean().item() for name, gain in gains.items()}


@pytest.mark.parametrize("top_k", [1, 10, 10**12])
@pytest.mark.parametrize("softmax", [PLAIN, {}], ids=["plain", "adaptive"])
def test_the_metrics_are_those_of_each_row_alone(softmax, top_k, capsys, monkeypatch):
    model = tiny(xl.TransfoXLLMHeadModel, same_length=False, zero_init_mems=False, **softmax)
    model.save_pretrained("model")
    rows, sizes, original = [[3 * id_ for id_ in row] for row in ROWS[:20]], [], ranking.ranking_sums
    monkeypatch.setattr(scoring, "MIN_POSITIONS", 1)
    monkeypatch.setattr(scoring, "MAX_LOGITS", 7 * VOCAB)
    monkeypatch.setattr(ranking, "ranking_sums", lambda *given: sizes.append(len(given[0])) or original(*given))
    options = "--file", write_rows("rows.jsonl", rows), "--reset-documents", "--tgt-len", 20, "--top-k", top_k
    results = run_cli(capsys, "evaluate", "--model", "model", *options)
    logits = torch.cat([model(torch.tensor([row[:-1]])).logits[0] for row in rows])
    expected = by_sorting(logits, torch.tensor([id_ for row in rows for id_ in row[1:]]), top_k)
    assert {name: results[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert max(sizes) == 7


def test_xlnet_is_ranked_from_left_to_right():
    model, ids = tiny(xl.XLNetLMHeadModel), tokens(40)
    model.save_pretrained("model")
    np.save("ids.npy", ids.numpy())
    logits = model(ids[None, 1:], perm_mask=torch.ones(1, 39, 39).triu(), target_mapping=torch.eye(39)[None]).logits
    expected, results = by_sorting(logits[0], ids[1:], 20), xl.evaluate_file("model", "ids.npy", top_k=20)
    assert {name: results[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_ranking_changes_no_loss_and_comes_before_dynamic_learning(capsys):
    tiny(xl.TransfoXLLMHeadModel).save_pretrained("model")
    np.save("ids.npy", np.arange(50) % 7)
    learning = {"dynamic": True, "dynamic_learning_rate": 0.1}
    ranked, unranked = (xl.evaluate_file("model", "ids.npy", tgt_len=9, top_k=k, **learning) for k in (9, None))
    assert ranked["loss"] == pytest.approx(unranked["loss"]) and len(ranked) == len(unranked) + 3
    static, dynamic = (xl.evaluate_file("model", "ids.npy", top_k=30, **own) for own in ({}, learning))
    assert static["mrr_at_30"] == dynamic["mrr_at_30"] > 0  # The file is one segment.
    assert "at least 1" in cli_error(capsys, "evaluate", "--model", "model", "--file", "ids.npy", "--top-k", 0)


def test_ties_count_as_if_they_were_broken_at_random():
    second_to_fourth = ranking.ranking_sums(torch.tensor([[1.0, 2, 1, 1, 0]]), torch.tensor([2]), 3)
    close(second_to_fourth, torch.tensor([2, 1 / 2 + 1 / 3, 1 / np.log2(3) + 1 / 2], dtype=torch.float64) / 3)
    assert ranking.ranking_sums(torch.zeros(1, 50), torch.tensor([0]), 5)[0] == pytest.approx(5 / 50)
    assert ranking.ranking_sums(torch.full((1, 50), torch.nan), torch.tensor([0]), 5).isnan().all()
