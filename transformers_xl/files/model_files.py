"""Which files of a folder belong to the model in it. Pushing uploads only these, and `convert` replaces only these."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
WEIGHTS = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(pytorch|adapter)_model(-\d+-of-\d+)?\.bin(\.index\.json)?|tf_model\.h5|flax_model\.msgpack"
)
"""Every name under which transformers and PEFT look for weights."""
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
VOCABULARIES = (
    *("spiece.model", "vocab.pkl", "vocab.bin", "vocab.txt", "vocab.json", "merges.txt"),
    *("sentencepiece.bpe.model", "spm.model", "tokenizer.model"),
)
"""A tokenizer reads these only if there is no `tokenizer.json`."""
NOT_ALWAYS_VOCABULARIES = ("vocab.txt", "vocab.json")
"""Users give these names to files of their own, so they count only beside a tokenizer's config."""
MODULES = "modules.json"
"""sentence-transformers lists the stages of a model in it, such as its pooling. Each may have a folder."""
AROUND_MODULES = re.compile(
    r"modules\.json|sentence_\w+_config\.json|config_(sentence_transformers|setfit)\.json|model_head\.pkl"
)


def model_files(folder: Path) -> list[str]:
    """The names of the configs, weights, tokenizer files and remote code that loading this folder reads."""
    present = {path.name for path in folder.iterdir() if path.is_file()}
    names = {*CONFIGS, *TOKENIZER_FILES, *_remote_code(folder)}
    if "tokenizer.json" not in present:
        names |= set(VOCABULARIES) - set(() if "tokenizer_config.json" in present else NOT_ALWAYS_VOCABULARIES)
    names |= _first_weights(folder, present, "model.safetensors", "pytorch_model.bin")
    names |= _first_weights(folder, present, "adapter_model.safetensors", "adapter_model.bin")
    if MODULES not in present:
        return sorted(names & present)
    return sorted({*(names & present), *filter(AROUND_MODULES.fullmatch, present), *_module_files(folder)})


def superseded(old: Collection[str], new: Collection[str]) -> list[str]:
    """The `old` files that loading would take for a part of the `new` model, or in place of it."""
    folders = {name.rpartition("/")[0] for name in new} | {""}
    beside = {name: name.rpartition("/")[2] for name in old if name.rpartition("/")[0] in folders}
    stale = {name for name, own in beside.items() if WEIGHTS.fullmatch(own) or own in (*CONFIGS, MODULES)}
    if any(name in new for name in (*TOKENIZER_FILES, *VOCABULARIES)):
        stale |= set(old) & set(TOKENIZER_FILES)
    return sorted(stale - set(new))


def free_name(name: str, folder: Path, ours: Collection[str]) -> str:
    """`name`, or if the user has such a file, one like `README.1.md`."""
    path, number = Path(name), 0
    while name not in ours and (folder / name).exists():
        number += 1
        name = path.with_suffix(f".{number}{path.suffix}").as_posix()
    return name


def _module_files(folder: Path) -> Iterator[str]:
    """The configs, weights and vocabularies in the stages' folders, and the code of a stage that is the user's own."""
    try:
        modules = [(folder / one["path"], one["type"]) for one in json.loads((folder / MODULES).read_bytes())]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / MODULES} is not the list that sentence-transformers writes ({error}).") from None
    for path, class_name in modules:
        if not path.is_dir() or not path.resolve().is_relative_to(folder.resolve()):
            raise FileNotFoundError(f"{folder / MODULES} names {path}, which is no folder inside the model's.")
        yield from _code_files(folder, [class_name.rpartition(".")[0]])
        for inner in path.glob("**/") if path != folder else ():
            names = {*model_files(inner), *(config.name for config in inner.glob("*config.json"))}
            yield from ((inner / name).relative_to(folder).as_posix() for name in names)


def _first_weights(folder: Path, present: Collection[str], *preferred: str) -> set[str]:
    """The first of these weight files that exists, whole or as an index with its shards."""
    for name in preferred:
        if name in present:
            return {name}
        if (index := f"{name}.index.json") in present:
            return {index, *filter(WEIGHTS.fullmatch, read_settings(folder / index).get("weight_map", {}).values())}
    return set()


def _remote_code(folder: Path) -> set[str]:
    """The modules that the configs' `auto_map` names, and those that they import."""
    maps = [read_settings(folder / name).get("auto_map") for name in ("config.json", "tokenizer_config.json")]
    return _code_files(folder, re.findall(r'"(\w+)\.\w+"', json.dumps(maps)))


def _code_files(folder: Path, modules: Collection[str]) -> set[str]:
    found = [path for module in modules if (path := folder / f"{module}.py").is_file()]
    return {Path(file).name for module in found for file in (str(module), *get_relative_import_files(module))}


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object that lists other files. One that is missing or damaged lists none."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
