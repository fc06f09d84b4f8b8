"""Pushing a saved model folder to the Hub. Every command, job and `MemoryTrainer` pushes through `push_folder`."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from transformers import PreTrainedConfig

from ..files.display import command_line
from ..files.model_files import CONFIGS, MODULES, WEIGHTS, model_files, superseded
from ..files.record import Record, written_by_us
from ..files.saving import recover
from ..modeling.privacy import open_repository
from ..tokenization.tokenization_transfo_xl import without_cut_words
from .cards import CARD, cards_in, is_hub_id, is_our_card, model_card, renamed

SAVED_PATH = re.compile(r"(base_model)?_?name_or_path|\w+_file")
"""The keys under which transformers and PEFT write down where a model or a vocabulary was loaded from."""
LOCAL_RESULTS = ("predictions", "output_dir")
LOSS_CURVE = re.compile(r"loss(\.\d+)?\.png")


class PushError(OSError):
    """The Hub refused a push, or could not be reached."""


def push(
    folder: str | Path,
    repo_id: str | None = None,
    *,
    public: bool = False,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
) -> dict[str, str]:
    """Upload a model as one commit, which also deletes the weights that it replaces. The folder is only read.

    Args:
        folder: A saved model. Only the model's own files and its card are uploaded.
        repo_id: The repository, by default one of the folder's name.
        public: Make a new repository public. By default it is private.
        private: Refuse a repository that exists and is public.
        token: A Hub token with write access, by default the one that is logged in.
        revision: The branch to push to.
    """
    return push_folder(Path(folder), repo_id, wants_privacy(public, private), token, revision)[0]


def wants_privacy(public: bool, private: bool | None) -> bool | None:
    """True if the repository must be private, False if a new one is to be public, and None if nothing was said."""
    if public and private:
        raise ValueError("A repository cannot be both public and private. Pass only one of the two options.")
    return False if public else private


def push_folder(
    folder: Path,
    repo_id: str | None,
    private: bool | None,
    token: str | None,
    revision: str | None,
    message: str = "Upload the model",
) -> tuple[dict[str, str], Any]:
    """The result that commands print, and the Hub's `CommitInfo`. `private` is what `wants_privacy` returns."""
    recover(folder)
    names = model_files(folder) if folder.is_dir() else []
    if not {"config.json", "adapter_config.json"} & set(names):
        raise FileNotFoundError(f"{folder} is no model folder: it has no config.json.")
    if not any(map(WEIGHTS.fullmatch, names)):
        raise FileNotFoundError(f"{folder} is no model folder: it has no weights.")
    files = {name: _for_others(folder / name) for name in names} | _notes_of_the_run(folder)
    repo_id = repo_id or folder.resolve().name
    api = HfApi(token=token)
    try:
        repo_id, is_private = open_repository(repo_id, private, token, private_by_default=True)
        if revision and not revision.startswith("refs/pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        old = api.list_repo_files(repo_id, revision=revision)
        old_card = Path(api.hf_hub_download(repo_id, CARD, revision=revision)).read_bytes() if CARD in old else None
        files |= _card(folder, names, repo_id, old_card)
        stale = superseded(old, files)
        if _is_adapter_for(repo_id, folder):
            stale = [name for name in stale if name.startswith("adapter_")]
        operations: list[Any] = [*map(CommitOperationAdd, files, files.values()), *map(CommitOperationDelete, stale)]
        commit = api.create_commit(repo_id, operations, commit_message=message, revision=revision)
    except Exception as error:  # Refusals and broken connections come as many unrelated types.
        again = ["transformers-xl", "push", str(folder), repo_id]
        again += [] if private is None else ["--private" if private else "--public"]
        again += ["--revision", revision] if revision else []
        cause = " ".join(str(error).split()) or type(error).__name__
        raise PushError(
            f"Could not push to {repo_id}: {cause} The model is whole in {folder}. To push again: {command_line(again)}"
        ) from error
    return {"url": f"{api.endpoint}/{repo_id}", "visibility": "private" if is_private else "public"}, commit


def _for_others(path: Path) -> Path | bytes:
    """A file without this machine's paths, and without the words that were cut from a vocabulary."""
    if path.name not in (*CONFIGS, "tokenizer_config.json"):
        return path
    settings = json.loads(path.read_bytes())
    local = [key for key, value in settings.items() if SAVED_PATH.fullmatch(key) and isinstance(value, str)]
    if path.name == "adapter_config.json":  # An adapter needs its base model's name, if that is on the Hub.
        local = [key for key in local if not is_hub_id(settings[key])]
    kept = without_cut_words({key: value for key, value in settings.items() if key not in local})
    return path if kept == settings else json.dumps(kept, indent=2).encode()


def _notes_of_the_run(folder: Path) -> dict[str, Path | bytes]:
    """The scores and the loss curve, if a job wrote them. Users have files of these names too."""
    curves = list(filter(LOSS_CURVE.fullmatch, written_by_us(folder)))
    notes: dict[str, Path | bytes] = {"loss.png": folder / curves[0]} if curves else {}
    if results := Record.read(folder).results:
        scores = {name: value for name, value in results.items() if name not in LOCAL_RESULTS}
        notes["results.json"] = json.dumps(scores, indent=2).encode()
    return notes


def _card(folder: Path, names: list[str], repo_id: str, old_card: bytes | None) -> dict[str, bytes]:
    """The card that we wrote into the folder. Without one, a new card, unless the user wrote one on the Hub."""
    if cards := cards_in(folder):
        return {CARD: renamed(cards[-1].read_text(encoding="utf-8"), repo_id).encode()}
    if MODULES in names:  # Our card would show how to load its first stage alone.
        return {}
    if "config.json" not in names or (old_card is not None and not is_our_card(old_card)):
        return {}
    settings = json.loads((folder / "config.json").read_bytes())
    config = PreTrainedConfig()
    vars(config).update(settings)
    has_tokenizer = "tokenizer_config.json" in names
    keeps_accents = has_tokenizer and json.loads((folder / "tokenizer_config.json").read_bytes()).get("keep_accents")
    card = model_card(config, repo_id, has_tokenizer=has_tokenizer, keeps_accents=bool(keeps_accents))
    return {CARD: str(card).encode()}


def _is_adapter_for(repo_id: str, folder: Path) -> bool:
    """Whether the repository's own weights are the base model of the adapter in `folder`."""
    path = folder / "adapter_config.json"
    return path.exists() and json.loads(path.read_bytes()).get("base_model_name_or_path") == repo_id
