"""Pushing a saved model folder to the Hub."""

import shlex
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from ..modeling.privacy import open_repository
from .cards import renamed

NOT_PUSHED = ("checkpoint-*", "predictions*", "training_args.bin", ".*", "_*")


class PushError(OSError):
    """The Hub refused a push, or could not be reached."""


def push(
    folder: str | Path,
    repo_id: str | None = None,
    *,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
) -> dict[str, str]:
    """Upload a model folder as one commit. The folder is only read.

    Args:
        folder: A saved model. Its checkpoints and predictions stay behind.
        repo_id: The repository, by default one of the folder's name.
        private: Make a new repository private, and refuse one that is public.
        token: A Hub token with write access, by default the one that is logged in.
        revision: The branch to push to.
    """
    folder = Path(folder)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} is no model folder: it has no config.json.")
    repo_id = repo_id or folder.resolve().name
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and not any(map(path.match, NOT_PUSHED))]
    api = HfApi(token=token)
    try:
        repo_id = open_repository(repo_id, private, token)
        if revision and not revision.startswith("refs/pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        operations = [CommitOperationAdd(path.name, _content(path, repo_id)) for path in files]
        api.create_commit(repo_id, operations, commit_message="Upload the model", revision=revision)
    except Exception as error:  # Refusals and broken connections come as many unrelated types.
        again = ["transformers-xl", "push", str(folder), repo_id, *["--private"] * bool(private)]
        again += ["--revision", revision] if revision else []
        cause = " ".join(str(error).split()) or type(error).__name__
        raise PushError(
            f"Could not push to {repo_id}: {cause} The model is whole in {folder}. To push again: {shlex.join(again)}"
        ) from error
    return {"url": f"{api.endpoint}/{repo_id}"}


def _content(path: Path, repo_id: str) -> Path | bytes:
    return renamed(path.read_text(encoding="utf-8"), repo_id).encode() if path.name == "README.md" else path
