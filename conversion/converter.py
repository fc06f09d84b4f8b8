"""The `convert` job."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import save_file
from tqdm.auto import tqdm
from transformers import GenerationConfig

from ..hub.cards import CARD, model_card, tokenizer_details
from ..options.declaring import Options, PathLike, Results, job
from . import transfo_xl_nvidia, transfo_xl_pytorch, transfo_xl_tensorflow, xlnet_tensorflow
from .checkpoint import Checkpoint, ConversionError, Converted, Settings
from .sources import Source, open_source
from .tensor_bundle import read_bundle
from .torch_file import read_torch_file
from .transformers_folder import read_folder, read_json
from .vocabularies import find_vocabulary, make_tokenizer
from .writing import check_destination, checked_weights, nearest_folder, staged

OPTIMIZER_STATE = re.compile(
    r".*/((Adam|LAMB)(_1)?|adam_[mv])|(.*/)?(global_step|beta[12]_power)(_\d+)?|current_loss_scale|good_steps"
)
NVIDIA_TRAINING_STATE = re.compile(r"in_progress|Variable(_\d+)?")
"""NVIDIA's TensorFlow code also saves its memory and its summed gradients, without names."""
MEGATRON_FILE = re.compile(r"mp_rank_\d+_model_states\.pt|model_optim_rng\.pt")
ORIGINS = {
    "tensorflow": "a TensorFlow checkpoint",
    "pytorch": "a model of the authors' PyTorch code",
    "nvidia": "a checkpoint of NVIDIA's PyTorch code",
    "transformers": "a transformers 4 folder",
}


@dataclass(frozen=True)
class _Reading:
    converted: Converted
    origin: str
    config_file: Path | None
    tensors_used: int
    optimizer_tensors: int
    left_out: list[str]


@dataclass
class _WhereOptions(Options):
    source: Annotated[PathLike, "A folder, a checkpoint prefix, one of its files, or a zip."]
    dest: Annotated[PathLike, "The folder to write."]
    _: KW_ONLY
    checkpoint: Annotated[
        PathLike | None, "Which one to convert, as a path inside the folder or zip, if that holds several."
    ] = None
    overwrite: Annotated[bool, "Replace a model in `dest`. Other files there are kept."] = False


@dataclass(kw_only=True)
class ConvertOptions(_WhereOptions):
    """These are what checkpoints do not store. Each is refused unless the checkpoint's reader asks for it."""

    vocab: Annotated[
        PathLike | None,
        "The vocabulary, if it is not beside the checkpoint: a spiece.model, cache.pkl, cache.pt, vocab.pkl, "
        "tokenizer.json or a list of words. It may lie inside the zip.",
    ] = None
    body_only: Annotated[bool, "Convert an XLNet without its head, which may be someone else's."] = False
    unit: Annotated[str | None, "What Transformer-XL's symbols are: word (also for sub-words), char or byte."] = None
    bos_token: Annotated[str | None, "The symbol that began each line of Transformer-XL's corpus."] = None
    eos_token: Annotated[str | None, "The symbol that ended each line, or none."] = None
    tgt_len: Annotated[int | None, "Transformer-XL's tokens per segment."] = None
    mem_len: Annotated[int | None, "How many positions the memory keeps."] = None
    clamp_len: Annotated[int | None, "The largest distance that attention tells apart; -1 for any."] = None
    same_length: Annotated[bool | None, "Whether every token of a Transformer-XL sees equally far back."] = None
    lower_case: Annotated[bool | None, "Whether the tokenizer lower-cases."] = None
    keep_accents: Annotated[bool | None, "Whether XLNet's tokenizer keeps accents."] = None
    labels: Annotated[Sequence[str] | None, "A classifier's label names, in the order of its outputs."] = None
    summary_type: Annotated[str | None, "How XLNet's classifier pools: last, first, mean or attn."] = None
    ff_activation: Annotated[str | None, "XLNet's activation: gelu or relu."] = None
    attn_type: Annotated[str | None, "Whether XLNet attends in both directions (bi) or one (uni)."] = None
    reuse_len: Annotated[int | None, "How many positions of an XLNet segment enter the memory."] = None
    bi_data: Annotated[bool | None, "Whether the second half of an XLNet batch is read backwards."] = None
    start_n_top: Annotated[int | None, "How many answer starts XLNet's SQuAD head keeps."] = None
    end_n_top: Annotated[int | None, "How many answer ends it keeps for each start."] = None

    def settings(self) -> Settings:
        values = vars(self) | {"body_only": self.body_only or None}
        names = inspect.get_annotations(ConvertOptions)
        return Settings({name: values[name] for name in names if values[name] is not None})


@job(ConvertOptions)
def convert(options: ConvertOptions) -> Results:
    """Write an original checkpoint as a Hugging Face folder, and report what was found and what was assumed.

    docs/conversion.md lists the value that is assumed for each setting that checkpoints do not store.
    """
    source, dest, settings = Path(options.source), Path(options.dest), options.settings()
    check_destination(source, dest, options.overwrite)
    with open_source(source, options.checkpoint, dest, nearest_folder(dest.parent)) as found:
        try:
            reading = _read(found, settings)
        except StrictDataclassError as error:
            raise ConversionError(f"The settings make no valid model: {error.__cause__ or error}") from error
        converted = reading.converted
        weights, config = checked_weights(converted), converted.config
        vocabulary = find_vocabulary(found, config.model_type, settings, has_own=reading.origin == "nvidia")
        tokenizer = make_tokenizer(vocabulary, found, config, settings) if vocabulary else None
    if tokenizer is None:
        settings.notes.append("No vocabulary was found, so this is the model alone. Pass --vocab to add its tokenizer.")
    if reading.left_out:
        settings.notes.append(
            f"{len(reading.left_out)} tensors of the head are left out, such as {reading.left_out[0]}."
        )
    name = converted.model_class.__name__
    settings.refuse_unasked(f"{name} without a vocabulary" if tokenizer is None else name)

    config.architectures, config.dtype = [name], "float32"
    with staged(dest) as folder:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        config.save_pretrained(folder)
        if converted.model_class.can_generate():
            GenerationConfig.from_model_config(config).save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        origin = f"Converted from {ORIGINS[reading.origin]}."
        assumed = {f"{setting} (assumed)": value for setting, value in settings.assumed.items()}
        card = model_card(config, str(dest), origin, settings=assumed, **tokenizer_details(tokenizer))
        card.save(folder / CARD)
    return {
        "source": ORIGINS[reading.origin],
        "checkpoint": found.shown(found.path),
        "config_file": reading.config_file and found.shown(reading.config_file),
        "vocabulary": vocabulary and found.shown(vocabulary),
        "architecture": name,
        "recognised": settings.recognised,
        "parameters": sum(tensor.numel() for key, tensor in weights.items() if not key.endswith("inv_freq")),
        "tensors_used": reading.tensors_used,
        "optimizer_tensors": reading.optimizer_tensors,
        "tokenizer": None if tokenizer is None else type(tokenizer).__name__,
        "read": settings.read,
        "assumed": settings.assumed,
        "notes": settings.notes,
        "output_dir": str(dest),
    }


def _read(source: Source, settings: Settings) -> _Reading:
    if MEGATRON_FILE.fullmatch(source.path.name):
        raise ConversionError(
            f"{source.path.name} is a Megatron checkpoint, as THUDM's Chinese-Transformer-XL is. Those models have "
            "GELU, biases in attention and a last layer norm, so they compute otherwise than Transformer-XL."
        )
    pickled = read_torch_file(source.path) if source.kind == "pytorch" else None
    if pickled is not None:
        tensors = pickled.tensors
    else:
        tensors = (read_bundle if source.kind == "tensorflow" else read_folder)(source.path)

    origin, config_file = str(source.kind), None
    with tqdm(total=len(tensors), desc="Converting", unit=" tensors", leave=False) as progress:
        checkpoint = Checkpoint(tensors, progress.update)
        if pickled is not None and pickled.model_config is not None:
            origin, converted = "nvidia", transfo_xl_nvidia.from_nvidia(checkpoint, pickled.model_config, settings)
        elif pickled is not None:
            converted = transfo_xl_pytorch.from_authors(checkpoint, pickled.modules, settings)
        elif source.kind == "transformers":
            config_file = source.path / "config.json"
            converted = transfo_xl_pytorch.from_transformers(checkpoint, source.path, settings)
        elif "transformer/r_w_bias" in checkpoint:
            converted = transfo_xl_tensorflow.from_tensorflow(checkpoint, settings)
        elif f"{xlnet_tensorflow.BODY}/r_w_bias" in checkpoint:
            config_file = _xlnet_config(source, settings)
            stated = read_json(config_file) if config_file else {}
            converted = xlnet_tensorflow.from_tensorflow(checkpoint, stated, settings)
        else:
            raise ConversionError(
                f"This is neither Transformer-XL nor XLNet: it has tensors such as {sorted(tensors)[:3]}."
            )

        left = sorted(checkpoint.unused)
        head = _foreign_head(checkpoint, converted.config.model_type, bool(settings.given.get("body_only")))
        for name in left:  # Damage there casts doubt on the whole file.
            tensors[name].read()
            progress.update()
    return _Reading(converted, origin, config_file, len(tensors) - len(left), len(left) - len(head), head)


def _xlnet_config(source: Source, settings: Settings) -> Path | None:
    """A fine-tuning run has none, but the pretrained model's lies beside the vocabulary that the user names."""
    name = "xlnet_config.json"
    places = [source.folder]
    if vocab := settings.given.get("vocab"):
        places += [source.named_file(vocab), source.named_file(vocab).parent]
    near = next((place / name for place in places if (place / name).is_file()), None)
    return near or (None if "ff_activation" in settings.given else source.side_file([name], "--ff-activation"))


def _foreign_head(checkpoint: Checkpoint, model_type: str, body_only: bool) -> list[str]:
    """The unused tensors that are no training state. Only `body_only` allows any, and none in the body itself."""
    states = [OPTIMIZER_STATE, NVIDIA_TRAINING_STATE] if "in_progress" in checkpoint else [OPTIMIZER_STATE]
    unknown = sorted(name for name in checkpoint.unused if not any(state.fullmatch(name) for state in states))
    in_body = [name for name in unknown if model_type != "xlnet" or name.startswith(f"{xlnet_tensorflow.BODY}/")]
    if in_body:
        raise ConversionError(
            f"The checkpoint has {len(in_body)} unexpected tensors, such as {in_body[:3]}. It comes from a fork whose "
            "layers compute otherwise."
        )
    if unknown and not body_only:
        raise ConversionError(
            f"The checkpoint has {len(unknown)} unexpected tensors, such as {unknown[:3]}. If they are a head that is "
            "not the authors', --body-only converts the rest."
        )
    return unknown
