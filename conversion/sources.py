"""Finding the checkpoint that a path means: a folder, a checkpoint prefix, one of its files, or a zip."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Literal

from ..tokenization.pickled_vocabulary import ZIP_ERRORS
from .checkpoint import MAX_BYTES, MAX_TENSORS, ConversionError

SEARCH_DEPTH = 3
MAX_EXPANSION, ALWAYS_UNPACKED = 100, 2**28
"""Weights hardly compress, so a large archive that expands a hundredfold is not a checkpoint."""
_BUNDLE_SUFFIX = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_SIDE_FILES = {"checkpoint", "xlnet_config.json", "spiece.model", "corpus-info.json", "cache.pkl", "cache.pt"}
_FOLDER_FILES = re.compile(r"config\.json|pytorch_model.*|model.*\.safetensors.*|vocab\.(pkl|bin)")


@dataclass(frozen=True)
class Source:
    kind: Literal["tensorflow", "pytorch", "transformers"]
    path: Path
    """The bundle's prefix, the `model.pt`, or the folder."""

    def beside(self, *names: str, in_data_folder: bool = False) -> Path | None:
        """A file that goes with the checkpoint. Transformer-XL's releases have `data/` beside `model/`."""
        folder = self.path if self.kind == "transformers" else self.path.parent
        folders = [folder, folder / "data", folder.resolve().parent / "data"] if in_data_folder else [folder]
        return next((place / name for place in folders for name in names if (place / name).is_file()), None)


@contextmanager
def open_source(path: Path, scratch: Path) -> Iterator[Source]:
    """A zip is unpacked into a temporary folder under `scratch`."""
    if not (path.suffix.lower() == ".zip" and path.is_file()):
        yield _locate(path, str(path))
        return
    with TemporaryDirectory(prefix=".unpacked-", dir=scratch) as folder:
        _unpack(path, Path(folder, "archive"))
        yield _locate(Path(folder, "archive"), str(path))


def _unpack(path: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            for member in members:
                name = member.filename.replace("\\", "/")
                if name.startswith("/") or PureWindowsPath(name).drive or ".." in PurePosixPath(name).parts:
                    raise ConversionError(f"{path.name} has a path that leaves its folder: {member.filename!r}.")
            size = sum(member.file_size for member in members)
            limit = min(MAX_BYTES, max(ALWAYS_UNPACKED, MAX_EXPANSION * path.stat().st_size))
            if size > limit or len(members) > MAX_TENSORS:
                raise ConversionError(
                    f"{path.name} declares {size:,} bytes in {len(members):,} files. "
                    f"The limit for an archive of its size is {limit:,} bytes and {MAX_TENSORS:,} files."
                )
            folder.mkdir()
            archive.extractall(folder)
    except ZIP_ERRORS as error:
        raise ConversionError(f"{path.name} is truncated or corrupt: {error}") from error


def _locate(path: Path, label: str) -> Source:
    if path.is_dir():
        return _search(path, label)
    prefix = path.with_name(_BUNDLE_SUFFIX.sub("", path.name))
    if prefix.with_name(prefix.name + ".index").is_file():
        return Source("tensorflow", prefix)
    if any(file.name.startswith(prefix.name + ".data-") for file in path.parent.glob("*.data-*")):
        raise ConversionError(f"The index {prefix.name}.index is missing from {path.parent}.")
    if not path.exists():
        raise FileNotFoundError(f"There is no file, folder or checkpoint prefix {path}.")
    if path.name in _SIDE_FILES:
        return _search(path.resolve().parent.parent if path.parent.name == "data" else path.parent, label)
    if _FOLDER_FILES.fullmatch(path.name):
        if not (path.parent / "config.json").is_file():
            raise ConversionError(f"{path.name} needs the config.json that was saved with it.")
        return Source("transformers", path.parent)
    if path.suffix in (".pt", ".pth"):
        return Source("pytorch", path)
    raise ConversionError(f"{path} is no TensorFlow checkpoint, model.pt, transformers folder or zip.")


def _search(folder: Path, label: str) -> Source:
    """The one checkpoint that is nearest to the top of a folder."""
    level = [folder]
    for _ in range(SEARCH_DEPTH + 1):
        found = [source for place in level for source in _sources_in(place)]
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(str(source.path.relative_to(folder)) for source in found[:8])
            raise ConversionError(f"{label} holds several checkpoints ({names}). Name the one to convert.")
        level = [child for place in level for child in sorted(place.glob("[!._]*")) if child.is_dir()]
    raise ConversionError(f"{label} holds no checkpoint: no *.index, model.pt, or config.json with weights.")


def _sources_in(folder: Path) -> list[Source]:
    prefixes = [index.with_suffix("") for index in sorted(folder.glob("[!.]*.index"))]
    if len(prefixes) > 1 and (folder / "checkpoint").is_file():  # TensorFlow notes its latest checkpoint there.
        latest = re.search(rb'^model_checkpoint_path: "(?:.*[/\\])?(.*)"', (folder / "checkpoint").read_bytes())
        prefixes = [prefix for prefix in prefixes if latest and prefix.name.encode() == latest[1]] or prefixes
    if prefixes:
        return [Source("tensorflow", prefix) for prefix in prefixes]
    for shard in folder.glob("[!.]*.data-*-of-*"):
        raise ConversionError(f"The index {_BUNDLE_SUFFIX.sub('', shard.name)}.index is missing from {folder}.")
    if (folder / "model.pt").is_file():
        return [Source("pytorch", folder / "model.pt")]
    has_weights = any(folder.glob("pytorch_model*.bin")) or any(folder.glob("model*.safetensors"))
    return [Source("transformers", folder)] if has_weights and (folder / "config.json").is_file() else []
