"""A Trainer that pushes as our commands do. Trainer's own push uploads every file in the output folder."""

import logging
from pathlib import Path
from typing import Any

from ..hub.pushing import PushError, push_folder
from ..modeling.privacy import open_repository
from .sharding import ShardingTrainer

logger = logging.getLogger(__name__)


class UploadingTrainer(ShardingTrainer):
    """Uploads only the model's files, makes a new repository private, and never writes the Hub token to disk."""

    hub_model_id: Any

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository, so that a wrong name or token shows before training.

        Args:
            token: In place of the arguments' `hub_token`.
            private: In place of their `hub_private_repo`.
        """
        if self.is_world_process_zero():
            args = self.args
            name = self.hub_model_id or args.hub_model_id or Path(str(args.output_dir)).resolve().name
            private = args.hub_private_repo if private is None else private
            self.hub_model_id, _ = open_repository(name, private, token or args.hub_token, private_by_default=True)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save an ordinary model folder, and push it if the arguments say so. Every process must call it.

        Args:
            output_dir: Where to, by default the run's folder.
            _internal_call: Do not push, whatever the arguments say.
        """
        token, self.args.hub_token = self.args.hub_token, None  # Trainer pickles its arguments beside the model.
        try:
            super().save_model(output_dir, _internal_call=True)
        finally:
            self.args.hub_token = token
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def push_to_hub(  # type: ignore[override]
        self,
        commit_message: str | None = "End of training",
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
    ) -> Any:
        """Upload the model, its tokenizer and a card. Every process must call it.

        Args:
            commit_message: The message of the commit.
            token: In place of the arguments' `hub_token`.
            revision: In place of their `hub_revision`.
            private: In place of their `hub_private_repo`.
        """
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.init_hf_repo(token, private)
        return self._push(Path(str(self.args.output_dir)), commit_message or "End of training", token, revision)

    def push_checkpoint(self, checkpoint: Path) -> None:
        """Under `hub_strategy="every_save"`, upload the checkpoint's model. A failed upload does not end the run.

        Args:
            checkpoint: Its folder.
        """
        if self.args.push_to_hub and self.args.hub_strategy == "every_save" and self.is_world_process_zero():
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            try:
                self._push(checkpoint, f"Training in progress, step {self.state.global_step}")
            except PushError as error:
                logger.warning("%s", error)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Overridden because Trainer would copy the weights into the output folder, and upload all of that."""

    def _push(self, folder: Path, message: str, token: str | None = None, revision: str | None = None) -> Any:
        args = self.args
        token, revision = token or args.hub_token, revision or args.hub_revision
        return push_folder(folder, self.hub_model_id, args.hub_private_repo, token, revision, message)[1]
