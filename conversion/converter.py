"""The `convert` job."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import save_file
from tqdm.auto import tqdm
from transformers import GenerationConfig

from ..hub.cards import CARD, model_card
from . import transfo_xl_pytorch, transfo_xl_tensorflow, xlnet_tensorflow
from .checkpoint import Checkpoint, ConversionError, Converted, Settings
from .sources import Source, open_source
from .tensor_bundle import read_bundle
from .torch_file import read_torch_file
from .transformers_folder import read_folder, read_json
from .vocabularies import find_tokenizer
from .writing import check_destination, checked_weights, nearest_folder, staged

OPTIMIZER_STATE = re.compile(r".*/(Adam|Adam_1|adam_m|adam_v)|(.*/)?(global_step|beta[12]_power)(_\d+)?")
ORIGINS = {
    "tensorflow": "a TensorFlow checkpoint",
    "pytorch": "a model of the authors' PyTorch code",
    "transformers": "a transformers 4 folder",
}


def convert(
    source: str | Path,
    dest: str | Path,
    *,
    vocab: str | Path | None = None,
    tgt_len: int | None = None,
    mem_len: int | None = None,
    clamp_len: int | None = None,
    same_length: bool | None = None,
    lower_case: bool | None = None,
    keep_accents: bool | None = None,
    labels: Sequence[str] | None = None,
    summary_type: str | None = None,
    ff_activation: str | None = None,
    attn_type: str | None = None,
    reuse_len: int | None = None,
    bi_data: bool | None = None,
    start_n_top: int | None = None,
    end_n_top: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write an original checkpoint as a Hugging Face folder, and report what was found and what was assumed.

    The options are what checkpoints do not store. docs/conversion.md lists the value that is assumed for each.

    Args:
        source: A folder, a checkpoint prefix, one of its files, or a zip.
        dest: The folder to write.
        vocab: The vocabulary, if it is not beside the checkpoint. A spiece.model, cache.pkl, cache.pt or vocab.pkl.
        tgt_len: Transformer-XL's tokens per segment.
        mem_len: How many positions the memory keeps.
        clamp_len: The largest distance that attention tells apart; -1 for any.
        same_length: Whether every token of a Transformer-XL sees equally far back.
        lower_case: Whether the tokenizer lower-cases.
        keep_accents: Whether XLNet's tokenizer keeps accents.
        labels: A classifier's label names, in the order of its outputs.
        summary_type: How XLNet's classifier pools: last, first, mean or attn.
        ff_activation: XLNet's activation: gelu or relu.
        attn_type: Whether XLNet attends in both directions (bi) or one (uni).
        reuse_len: How many positions of an XLNet segment enter the memory.
        bi_data: Whether the second half of an XLNet batch is read backwards.
        start_n_top: How many answer starts XLNet's SQuAD head keeps.
        end_n_top: How many answer ends it keeps for each start.
        overwrite: Replace a model in `dest`. Other files there are kept.
    """
    options = dict(locals())
    given = {k: v for k, v in options.items() if v is not None and k not in ("source", "dest", "overwrite")}
    source, dest, settings = Path(source), Path(dest), Settings(given)
    check_destination(source, dest, overwrite)
    with open_source(source, nearest_folder(dest.parent)) as found:
        try:
            converted, tensors, optimizer_state = _read(found, settings)
        except StrictDataclassError as error:
            raise ConversionError(f"The settings make no valid model: {error.__cause__ or error}") from error
        weights, config = checked_weights(converted), converted.config
        tokenizer = find_tokenizer(found, config, settings)
    if tokenizer is None:
        settings.notes.append("No vocabulary was found, so this is the model alone. Pass --vocab to add its tokenizer.")
    settings.refuse_unasked(converted.model_class.__name__ + " without a vocabulary" * (tokenizer is None))

    config.architectures, config.dtype = [converted.model_class.__name__], "float32"
    with staged(dest) as folder:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        config.save_pretrained(folder)
        if converted.model_class.can_generate():
            GenerationConfig.from_model_config(config).save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        origin = f"Converted from {ORIGINS[found.kind]}."
        assumed = {f"{name} (assumed)": value for name, value in settings.assumed.items()}
        card = model_card(config, str(dest), origin, settings=assumed, has_tokenizer=tokenizer is not None)
        card.save(folder / CARD)
    return {
        "source": ORIGINS[found.kind],
        "architecture": config.architectures[0],
        "recognised": settings.recognised,
        "parameters": sum(tensor.numel() for name, tensor in weights.items() if not name.endswith("inv_freq")),
        "tensors_used": tensors - optimizer_state,
        "optimizer_tensors": optimizer_state,
        "tokenizer": None if tokenizer is None else type(tokenizer).__name__,
        "assumed": settings.assumed,
        "notes": settings.notes,
        "output_dir": str(dest),
    }


def _read(source: Source, settings: Settings) -> tuple[Converted, int, int]:
    """The converted model, the number of tensors in the checkpoint, and how many of those are optimizer state."""
    pickled = read_torch_file(source.path) if source.kind == "pytorch" else None
    if pickled is not None:
        tensors = pickled.tensors
    else:
        tensors = (read_bundle if source.kind == "tensorflow" else read_folder)(source.path)

    with tqdm(total=len(tensors), desc="Converting", unit=" tensors", leave=False) as progress:
        checkpoint = Checkpoint(tensors, progress.update)
        if pickled is not None:
            converted = transfo_xl_pytorch.from_authors(checkpoint, pickled.modules, settings)
        elif source.kind == "transformers":
            converted = transfo_xl_pytorch.from_transformers(checkpoint, source.path, settings)
        elif "transformer/r_w_bias" in checkpoint:
            converted = transfo_xl_tensorflow.from_tensorflow(checkpoint, settings)
        elif f"{xlnet_tensorflow.BODY}/r_w_bias" in checkpoint:
            stated = source.beside("xlnet_config.json")
            converted = xlnet_tensorflow.from_tensorflow(checkpoint, read_json(stated) if stated else {}, settings)
        else:
            raise ConversionError(
                f"This is neither Transformer-XL nor XLNet: it has tensors such as {sorted(tensors)[:3]}."
            )

        left = sorted(checkpoint.unused)
        if unknown := [name for name in left if not OPTIMIZER_STATE.fullmatch(name)]:
            raise ConversionError(f"The checkpoint has {len(unknown)} unexpected tensors, such as {unknown[:3]}.")
        for name in left:  # Damage there casts doubt on the whole file.
            tensors[name].read()
            progress.update()
    return converted, len(tensors), len(left)
