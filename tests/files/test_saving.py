"""A save that fails at any point loses nothing, and names its path."""

import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from file_systems import DISK, Killed
from helpers import REFERENCE, saved_with_tokenizer
from short_runs import SMALL, resume, run
from transformers import AutoModelForCausalLM, AutoTokenizer, modeling_utils

import transformers_xl as xl
from transformers_xl.conversion import converter
from transformers_xl.files import saving
from transformers_xl.language import memory_trainer
from transformers_xl.loading.models import load_config
from transformers_xl.training import output
from transformers_xl.training.checkpoints import whole_checkpoint

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


@pytest.fixture
def disk(monkeypatch):
    """It has neither links nor renaming of folders, and sees what torch and safetensors write without Python."""
    savers = [(torch, "save"), (modeling_utils, "safe_save_file"), (memory_trainer, "save_file")]
    for module, name in (*savers, (converter, "save_file")):
        monkeypatch.setattr(module, name, DISK.native(getattr(module, name)))
    monkeypatch.setattr(output, "draw_loss", lambda history, path: path.write_bytes(b"slow to draw"))
    return DISK


def model_in(folder):
    return {name: Path(folder, name).read_bytes() for name in output.MODEL_FILES if Path(folder, name).exists()}


def recovered(folder, models):
    """Which of the models is in a folder after a failure. Until it is recovered, it is whole or has no weights."""
    left = model_in(folder)
    assert any(left.items() <= model.items() for model in models)
    assert left in models or "model.safetensors" not in left
    load_config(folder)
    return models.index(model_in(folder))


@pytest.mark.slow
def test_a_failure_at_any_write_rename_or_delete_loses_nothing(tmp_path, disk):
    out, draw = tmp_path / "out", random.Random(0)
    run("train", "old", max_steps=1, tokenizer="char", config_overrides=SMALL | {"d_model": 8})
    Path("old/notes.txt").write_text("mine")

    def replace_old(at, kills=False):
        """A checkpoint takes the place of the old run's, the next rotates it away, and then the model is saved."""
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree("old", out)
        with disk.mounted(out, at, kills):
            run("train", out, max_steps=2, save_steps=1, save_total_limit=1, overwrite_output_dir=True)

    replace_old(at=0)
    changes, models = disk.count, [model_in("old"), model_in(out)]
    checkpoints, seen = [], set()
    assert changes > 100
    for at in range(1, changes + 1):
        with suppress(OSError, Killed):
            replace_old(at, kills=draw.random() < 0.5)
        was_cut = (out / saving.STAGING / saving.JOURNAL).exists()
        left = shutil.copytree(out, f"left-{at}") if was_cut else out
        which = recovered(out, models)
        assert (out / "notes.txt").exists(), at
        checkpoint = whole_checkpoint(out)
        checkpoints.append((checkpoint.path.name, checkpoint.record.options["tokenizer"]))
        if (state := (checkpoints[-1], which, was_cut)) not in seen or draw.random() < 0.05:
            seen.add(state)
            assert AutoModelForCausalLM.from_pretrained(out).config.vocab_size == len(
                AutoTokenizer.from_pretrained(out)
            )
            resume("train", left)  # A resume recovers the folder by itself.
            ended, expected = model_in(left), models[checkpoints[-1][1] is None]
            assert all(ended[name] == expected[name] for name in output.MODEL_FILES[:3]), at
    assert set(checkpoints) == {("checkpoint-1", "char"), ("checkpoint-1", None), ("checkpoint-2", None)}


@pytest.mark.parametrize("kills", [False, True])
def test_a_failure_anywhere_in_convert_loses_nothing(kills, tmp_path, disk):
    out, outcomes = tmp_path / "out", set()
    xl.convert(REFERENCE / "txl-tf-wt103", "old")

    def replace_old(at):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree("old", out)
        with disk.mounted(out, at, kills):
            xl.convert(REFERENCE / "txl-hf4-classifier", out, overwrite=True)

    replace_old(at=0)
    models = [model_in("old"), model_in(out)]
    for at in range(1, disk.count + 1):
        with suppress(OSError, Killed):
            replace_old(at)
        outcomes.add(recovered(out, models))
    assert outcomes == {0, 1}


def test_recovery_may_itself_be_killed(tmp_path, disk):
    out, names = tmp_path / "out", ("config.json", "model.safetensors", "tokenizer.json")
    old, new = dict.fromkeys(names, b"old"), dict.fromkeys(names[:2], b"new")

    def save(files, stale=()):
        with saving.locked(out), saving.staging_in(out) as staging:
            for name, content in files.items():
                (staging / name).write_bytes(content)
            saving.commit(out, stale)

    for first in range(1, 30):
        for second in range(1, 12):
            save(old)
            with suppress(Killed), disk.mounted(out, first, kills=True):
                save(new, stale=names)
            with suppress(Killed), disk.mounted(out, second, kills=True):
                saving.recover(out)
            saving.recover(out)
            assert model_in(out) in (old, new), (first, second)
    assert model_in(out) == new


@pytest.mark.parametrize("job", ["convert", "memory", "predict"])
def test_a_write_that_fails_names_its_path(job, tmp_path):
    resource = pytest.importorskip("resource")
    model, target = saved_with_tokenizer(xl.XLNetForSequenceClassification, "model"), tmp_path / "target"
    write = {
        "convert": lambda: xl.convert(REFERENCE / "txl-tf-wt103", target),
        "memory": lambda: xl.Memory([torch.ones(64, 4, 64)]).save(target),
        "predict": lambda: xl.predict(model, "valid.csv", output_file=target),
    }[job]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # Every library then fails as on a full disk.
    try:
        with pytest.raises(OSError, match=re.escape(str(target))):
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not target.exists()
