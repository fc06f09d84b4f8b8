"""Keeping a private push private. The Hub applies `private` only to a repository that it creates."""

from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi


def open_repository(repo_id: str, private: bool | None, token: str | bool | None) -> str:
    """Create a repository if it is missing, and return its full id. A public one is refused if `private` is set."""
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and api.model_info(repo_id).private is False:
        raise PermissionError(
            f"{repo_id} exists and is public, so nothing was pushed. Make it private, or choose another name."
        )
    return repo_id


class PrivatePushes:
    """For a model, config or tokenizer, before its base from transformers: both ways of pushing respect `private`."""

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Push as usual, but refuse a public repository if `private` is set."""
        if options.get("private"):
            open_repository(repo_id, True, options.get("token"))
        return super().push_to_hub(repo_id, **options)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | PathLike[str], *args: object, **options: Any) -> Any:
        """Save as usual. With `push_to_hub`, refuse a public repository if `private` is set."""
        if options.get("push_to_hub") and options.get("private"):
            open_repository(options.get("repo_id") or Path(save_directory).name, True, options.get("token"))
        return super().save_pretrained(save_directory, *args, **options)  # type: ignore[misc]
