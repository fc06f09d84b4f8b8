"""Finding the checkpoint to resume from, when a killed run may have left its last one half written."""

import json
import logging
import re
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import Trainer

logger = logging.getLogger(__name__)
_NAME = re.compile(r"checkpoint-(\d+)")
WEIGHTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*", "global_step*")
OPTIMIZER = ("optimizer*", "global_step*")


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in folder.glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=_step, reverse=True)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            with safe_open(path, "pt"):
                pass
    except (ValueError, SafetensorError):
        return False
    return path.suffix not in (".pt", ".pth") or zipfile.is_zipfile(path)


class ResumingTrainer(Trainer):
    """A Trainer whose `resume_from_checkpoint` passes over half-written checkpoints."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self._whole_checkpoint(resume_from_checkpoint) if resume_from_checkpoint else None
        self._resume_own_state(checkpoint)
        return super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)

    def _resume_own_state(self, checkpoint: Path | None) -> None:
        """Load what a subclass adds to checkpoints, or start afresh."""

    def _required_files(self) -> list[tuple[str, ...]]:
        """Each entry lists patterns, one of which must match."""
        if self.args.save_only_model:
            return [("trainer_state.json",), WEIGHTS]
        return [("trainer_state.json",), WEIGHTS, OPTIMIZER, ("scheduler.pt", "global_step*"), ("rng_state*.pth",)]

    def _whole_checkpoint(self, request: bool | str | Path) -> Path | None:
        """The requested checkpoint, or the newest whole one before it. True, or a run's folder, asks for its last."""
        path = Path(self.args.output_dir or "." if request is True else str(request))
        if not path.is_dir() and request is not True:
            raise FileNotFoundError(f"There is no checkpoint at {path}.")
        if _NAME.fullmatch(path.name):
            candidates = [older for older in checkpoints_in(path.parent) if _step(older) <= _step(path)]
        else:  # A run's folder, or a checkpoint under another name.
            candidates = checkpoints_in(path) or ([path] if (path / "trainer_state.json").exists() else [])
        for candidate in candidates:
            complete = all(any(any(candidate.glob(p)) for p in patterns) for patterns in self._required_files())
            if complete and all(map(_is_whole, candidate.iterdir())):
                return candidate
            logger.warning("Passing over %s, which is incomplete.", candidate)
        if _NAME.fullmatch(path.name):
            raise ValueError(f"{path} is incomplete, and there is no whole checkpoint before it.")
        logger.warning("There is no whole checkpoint in %s, so training starts from the beginning.", path)
        return None
