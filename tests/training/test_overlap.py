"""No split leaks into another."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import story
from short_runs import OPTIONS, resume, run, stopped


@pytest.mark.parametrize("job", ["train", "pretrain"])
def test_validation_data_is_left_out_of_a_training_folder(job):
    Path("corpus").mkdir()
    for source, name in (("text.txt", "text.txt"), ("valid.txt", "valid.txt"), ("valid.txt", "a copy.txt")):
        shutil.copy(source, f"corpus/{name}")
    expected = run(job, "apart", validation_file="valid.txt")["perplexity"]
    assert run(job, train_file="corpus", validation_file="corpus/valid.txt")["perplexity"] == expected


@pytest.mark.parametrize("job", OPTIONS)
def test_the_training_data_is_refused_as_held_out_data_by_its_content(job):
    original = Path(OPTIONS[job]["train_file"])
    first, *lines = original.read_text().splitlines(keepends=True)
    copy, part = original.with_stem("copy"), original.with_stem("part")
    copy.write_text("".join([first, *reversed(lines)]).upper().replace(",COAL", ",coal").replace(",OTHER", ",other"))
    part.write_text("".join([first, *lines[:50]]))
    for role in ("validation", "test") if job == "finetune" else ("validation",):
        for file in (original.resolve(), copy, part):
            with pytest.raises(ValueError, match=f"both training and {role}"):
                run(job, **{f"{role}_file": file}, **{} if job == "finetune" else {"lower_case": True})
    assert not Path("out").exists()


@pytest.mark.parametrize("shape, options", [([-1], {}), ([-1, 20], {"by_row": True})])
def test_a_copy_of_token_ids_is_refused_too(shape, options):
    ids = np.random.default_rng(0).integers(0, 50, 2000).reshape(shape)
    np.save("ids.npy", ids), np.save("copy.npy", ids.astype(np.uint16))
    with pytest.raises(ValueError, match="both training and validation"):
        run("pretrain" if options else "train", train_file="ids.npy", validation_file="copy.npy", **options)


@pytest.mark.parametrize("job", ["train", "finetune"])
def test_rows_that_two_splits_share_are_counted(job):
    files = [Path(name) for name in (("rows.csv", "valid.csv") if job == "finetune" else ("text.txt", "valid.txt"))]
    training, held_out = (file.read_text().splitlines()[job == "finetune" :] for file in files)
    expected = sum(line in training for line in held_out if line)
    results = run(job, validation_file=files[1], **{"test_file": files[1]} if job == "finetune" else {})
    assert 0 < expected == results["seen_in_training"] == results.get("test_seen_in_training", expected)
    with pytest.raises(ValueError, match="both training and validation"):
        resume(job, validation_file=shutil.copy(files[0], files[0].with_stem("copy")))


def test_a_fresh_sample_of_repetitive_data_is_no_copy():
    Path("text.txt").write_text(story(4000))
    assert run("train", validation_file="valid.txt")["seen_in_training"] == story(150, 1).count(".")


def test_a_run_that_an_earlier_release_began_with_a_copy_as_its_test_data_goes_on():
    stopped("finetune", test_file="valid.csv")
    shutil.copy("rows.csv", "valid.csv")
    with pytest.raises(ValueError, match="both training and test"):
        resume("finetune")
    record = Path("out/checkpoint-3/run_record.json")
    record.write_text(record.read_text().replace('"test set"', '"test data"'))
    assert resume("finetune")["test_seen_in_training"] > 0
