"""Pushing from a trainer as our commands do. Trainer's own push uploads every file in the output folder."""

import logging
from pathlib import Path
from typing import Any

from ..hub.pushing import PushError, push_folder
from ..modeling.privacy import open_repository

logger = logging.getLogger(__name__)


def create_repository(trainer: Any, token: str | None, private: bool | None) -> None:
    """A new one is private by default. `token` and `private` come before the trainer's arguments."""
    args = trainer.args
    name = trainer.hub_model_id or args.hub_model_id or Path(args.output_dir).resolve().name
    private = args.hub_private_repo if private is None else private
    trainer.hub_model_id, _ = open_repository(name, private, token or args.hub_token, private_by_default=True)


def upload(trainer: Any, folder: Path, message: str, token: str | None = None, revision: str | None = None) -> Any:
    """Upload only the model's files, and return the Hub's `CommitInfo`."""
    args = trainer.args
    token, revision = token or args.hub_token, revision or args.hub_revision
    return push_folder(folder, trainer.hub_model_id, args.hub_private_repo, token, revision, message)[1]


def upload_checkpoint(trainer: Any, checkpoint: Path) -> None:
    """Under `hub_strategy="every_save"`, upload the checkpoint's model. A failed upload does not end the run."""
    if trainer.args.push_to_hub and trainer.args.hub_strategy == "every_save" and trainer.is_world_process_zero():
        trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
        try:
            upload(trainer, checkpoint, f"Training in progress, step {trainer.state.global_step}")
        except PushError as error:
            logger.warning("%s", error)
