"""Finding the checkpoint that a path means: a folder, a checkpoint prefix, one of its files, or a zip."""

import filecmp
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Literal

from ..tokenization.damaged_files import refuse_lfs_pointer
from ..tokenization.pickled_vocabulary import ZIP_ERRORS
from .checkpoint import MAX_BYTES, MAX_TENSORS, ConversionError

SEARCH_DEPTH, MAX_NAMES_SHOWN = 8, 12
MAX_EXPANSION, ALWAYS_UNPACKED = 100, 2**28
"""Weights hardly compress, so a large archive that expands a hundredfold is not a checkpoint."""
_BUNDLE_SUFFIX = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_SIDE_FILES = {"checkpoint", "xlnet_config.json", "spiece.model", "corpus-info.json", "cache.pkl", "cache.pt"}
_FOLDER_FILES = re.compile(r"config\.json|pytorch_model.*|model.*\.safetensors.*|vocab\.(pkl|bin)")
_TORCH_FILES = re.compile(r"(?!\.|cache|vocab|optim|sched|scaler|rng_state|mems).*\.pth?")
"""Training scripts keep their corpus and their other state in `.pt` files too."""


@dataclass(frozen=True)
class Source:
    kind: Literal["tensorflow", "pytorch", "transformers"]
    path: Path
    """The bundle's prefix, the `.pt` file, or the folder."""
    root: Path | None = None
    """The folder that was searched for it, if any."""
    archive: Path | None = None
    """The zip that was unpacked into `root`, if any."""

    @property
    def folder(self) -> Path:
        return self.path if self.kind == "transformers" else self.path.parent

    def shown(self, path: Path) -> str:
        """A path as the user knows it, which is not that of the temporary folder of a zip."""
        if self.archive and self.root and path.is_relative_to(self.root):
            return str(self.archive / path.relative_to(self.root))
        return str(path)

    def named_file(self, name: str | Path) -> Path:
        """A path that the user gave. It may lie inside the zip."""
        if not (self.archive and self.root) or Path(name).exists():
            return Path(name)
        inner = Path(name).relative_to(self.archive) if Path(name).is_relative_to(self.archive) else name
        return self.root / inner if (self.root / inner).exists() else Path(name)

    def side_file(self, names: Sequence[str], flag: str, in_data_folder: bool = False) -> Path | None:
        """The file that goes with the checkpoint, by the first of its `names` that is there.

        It lies beside the checkpoint, or else anywhere in the searched folder: a fine-tuning run has no copy of the
        pretrained model's files. Transformer-XL's releases have `data/` beside `model/`.
        """
        near = [self.folder]
        if in_data_folder:
            near += [self.folder / "data", self.folder.resolve().parent / "data"]
        for folders in (near, _folders(self.root) if self.root else []):
            for name in names:
                found = [folder / name for folder in folders if (folder / name).is_file()]
                if not all(filecmp.cmp(found[0], other, shallow=False) for other in found[1:]):
                    listed = _listed([self.shown(file) for file in found])
                    raise ConversionError(f"Several files could go with this checkpoint ({listed}). Pass {flag}.")
                if found:
                    return found[0]
        return None


@contextmanager
def open_source(path: Path, checkpoint: str | Path | None, dest: Path, scratch: Path) -> Iterator[Source]:
    """`checkpoint` picks one inside a folder or zip. A zip is unpacked into a temporary folder under `scratch`."""
    if not (path.suffix.lower() == ".zip" and path.is_file()):
        if checkpoint is not None and not path.is_dir():
            raise ConversionError(f"--checkpoint picks one inside a folder or a zip, and {path} is neither.")
        yield _pick(path, checkpoint, str(path), dest) if path.is_dir() else _locate(path, dest)
        return
    with TemporaryDirectory(prefix=".unpacked-", dir=scratch) as folder:
        root = Path(folder, "archive").resolve()
        _unpack(path, root)
        yield replace(_pick(root, checkpoint, str(path), dest), archive=path)


def _unpack(path: Path, folder: Path) -> None:
    refuse_lfs_pointer(path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            for member in members:
                name = member.filename = member.filename.replace("\\", "/")  # Some Windows tools write those.
                if name.startswith("/") or PureWindowsPath(name).drive or ".." in PurePosixPath(name).parts:
                    raise ConversionError(f"{path.name} has a path that leaves its folder: {name!r}.")
            size = sum(member.file_size for member in members)
            limit = min(MAX_BYTES, max(ALWAYS_UNPACKED, MAX_EXPANSION * path.stat().st_size))
            if size > limit or len(members) > MAX_TENSORS:
                raise ConversionError(
                    f"{path.name} declares {size:,} bytes in {len(members):,} files. "
                    f"The limit for an archive of its size is {limit:,} bytes and {MAX_TENSORS:,} files."
                )
            folder.mkdir()
            archive.extractall(folder, members)
    except ZIP_ERRORS as error:
        raise ConversionError(f"{path.name} is truncated or corrupt: {error}") from error


def _pick(root: Path, checkpoint: str | Path | None, label: str, dest: Path) -> Source:
    """The only checkpoint under `root`, or the one that the user named."""
    path = root / str(checkpoint or "").replace("\\", "/")
    if not path.is_dir():
        if not (path.exists() or path.with_name(path.name + ".index").exists()):
            raise ConversionError(
                f"{label} has no checkpoint {checkpoint}. It holds: {_names(_search(root, dest), root)}."
            )
        return replace(_locate(path, dest), root=root)
    found = (_sources_in(path) if checkpoint is not None else []) or _search(path, dest)
    if not found:
        raise ConversionError(f"{label} holds no checkpoint: no *.index, *.pt, or config.json with weights.")
    if len(found) > 1:
        raise ConversionError(f"{label} holds several checkpoints ({_names(found, root)}). Name one with --checkpoint.")
    return replace(found[0], root=root)


def _locate(path: Path, dest: Path) -> Source:
    """The checkpoint that a prefix or a file belongs to."""
    prefix = path.with_name(_BUNDLE_SUFFIX.sub("", path.name))
    if prefix in _prefixes_in(path.parent):
        return Source("tensorflow", prefix)
    if not path.exists():
        raise FileNotFoundError(f"There is no file, folder or checkpoint prefix {path}.")
    if path.name in _SIDE_FILES:
        folder = path.resolve().parent.parent if path.parent.name == "data" else path.parent
        found = _sources_in(folder) or _search(folder, dest)
        if len(found) != 1:
            raise ConversionError(f"{path.name} is no checkpoint. Name one: {folder} holds {_names(found, folder)}.")
        return found[0]
    if _FOLDER_FILES.fullmatch(path.name):
        if not (path.parent / "config.json").is_file():
            raise ConversionError(f"{path.name} needs the config.json that was saved with it.")
        return Source("transformers", path.parent)
    if path.suffix in (".pt", ".pth"):
        return Source("pytorch", path)
    raise ConversionError(f"{path} is no TensorFlow checkpoint, .pt file, transformers folder or zip.")


def _folders(root: Path) -> list[Path]:
    """`root` and the folders in it, each once even if links lead to it. Hidden ones and macOS's own are left out."""
    found, level = {root.resolve(): root}, [root]
    for _ in range(SEARCH_DEPTH):
        children = [child for folder in level for child in sorted(folder.glob("[!.]*")) if child.is_dir()]
        level = []
        for child in children:
            real = child.resolve()
            if child.name != "__MACOSX" and real not in found and not root.resolve().is_relative_to(real):
                found[real] = child
                level.append(child)
    return list(found.values())


def _search(root: Path, dest: Path) -> list[Source]:
    found = [
        source for folder in _folders(root) if folder.resolve() != dest.resolve() for source in _sources_in(folder)
    ]
    finished = {source.path for source in found if source.kind == "transformers"}
    # Trainer keeps the steps of a run inside the folder of its final model.
    return [s for s in found if not (s.folder.name.startswith("checkpoint-") and s.folder.parent in finished)]


def _prefixes_in(folder: Path) -> list[Path]:
    files = [*folder.glob("[!.]*.index"), *folder.glob("[!.]*.data-*-of-*")]
    return sorted(
        {file.with_name(_BUNDLE_SUFFIX.sub("", file.name)) for file in files if _BUNDLE_SUFFIX.search(file.name)}
    )


def _sources_in(folder: Path) -> list[Source]:
    prefixes = _prefixes_in(folder)
    if len(prefixes) > 1 and (folder / "checkpoint").is_file():
        # TensorFlow notes a run's latest step there. It stands for the run's other steps, but not for another run.
        noted = re.search(rb'^model_checkpoint_path: "(?:.*[/\\])?(.*)"', (folder / "checkpoint").read_bytes())
        for latest in [prefix for prefix in prefixes if noted and prefix.name.encode() == noted[1]]:
            earlier = re.compile(re.escape(re.sub(r"-\d+$", "", latest.name)) + r"-\d+")
            prefixes = [prefix for prefix in prefixes if prefix == latest or not earlier.fullmatch(prefix.name)]
    found = [Source("tensorflow", prefix) for prefix in prefixes]
    has_weights = any(folder.glob("pytorch_model*.bin")) or any(folder.glob("model*.safetensors"))
    if has_weights and (folder / "config.json").is_file():
        found.append(Source("transformers", folder))
    files = (file for file in sorted(folder.glob("*.pt*")) if _TORCH_FILES.fullmatch(file.name) and file.is_file())
    return found + [Source("pytorch", file) for file in files]


def _names(sources: Sequence[Source], root: Path) -> str:
    """As `--checkpoint` takes them. A transformers folder that holds others too is named by its config."""
    shared = [source.folder for source in sources if source.kind != "transformers"]
    paths = (source.path / "config.json" if source.path in [root, *shared] else source.path for source in sources)
    return _listed([path.relative_to(root).as_posix() for path in paths]) or "none"


def _listed(names: Sequence[str]) -> str:
    shown, hidden = ", ".join(names[:MAX_NAMES_SHOWN]), len(names) - MAX_NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
