"""XLNet's rows of benchmarks/published.py, on a replica of the released model."""

import json

import published
import pytest
from helpers import shared
from stand_ins import thin_out


def printed_row(capsys, replicas, folder, task):
    paths = [replicas / "xlnet/xlnet-base-cased", "--data-dir", folder, "--runs", folder / "runs"]
    published.main([task, *map(str, paths), "--max-steps", "1"])
    results = json.loads((folder / f"runs/published-{task}/results.json").read_bytes())
    return capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | "), results


@pytest.mark.slow
def test_a_glue_score_is_in_percent_beside_the_papers(replicas, tmp_path, capsys):
    (tmp_path / "SST-2").mkdir()
    for name in ("train.tsv", "dev.tsv"):
        lines = shared(f"glue/SST-2/{name}").read_text(encoding="utf-8").splitlines(keepends=True)
        (tmp_path / "SST-2" / name).write_text("".join(lines[:21]), encoding="utf-8")
    row, results = printed_row(capsys, replicas, tmp_path, "sst2")
    assert row == ["sst2", "accuracy", f"{100 * results['accuracy']:.2f}", "94.7", "95.6", "20"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "task, measure, paper", [("squad", "exact", ["none", "88.95"]), ("squad_v2", "best_exact", ["80.18", "86.12"])]
)
def test_a_squad_score_is_beside_the_papers(task, measure, paper, replicas, tmp_path, capsys):
    for name, every in (("train-v2.0.json", 400), ("dev-v1.1.json", 1100), ("dev-v2.0.json", 1200)):
        thin_out(shared(f"squad/{name}"), tmp_path / name, every)
    row, results = printed_row(capsys, replicas, tmp_path, task)
    assert row == [task, measure, f"{results[measure]:.2f}", *paper, "10"]
