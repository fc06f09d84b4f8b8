"""Keeping a private push private. The Hub applies `private` only to a repository that it creates."""

from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi


def open_repository(
    repo_id: str, private: bool | None, token: str | bool | None, private_by_default: bool = False
) -> tuple[str, bool]:
    """Create a repository if it is missing. Returns its full id, and whether it is private.

    A public one is refused if `private` is true. With None, a new one is private only if `private_by_default` is set.
    """
    api = HfApi(token=token)
    create_private = True if private is None and private_by_default else private
    repo_id = api.create_repo(repo_id, private=create_private, exist_ok=True).repo_id
    is_private = bool(api.model_info(repo_id).private)
    if private and not is_private:
        raise PermissionError(
            f"{repo_id} exists and is public, so nothing was pushed. Make it private, or choose another name."
        )
    return repo_id, is_private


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
