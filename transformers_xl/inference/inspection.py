"""The `inspect` job: pictures of what a model attends to, and why."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor
from transformers import AutoModel

from ..loading.models import load_trained
from ..modeling.attention.masks import ALL, Mask
from ..modeling.attention.relative import naive_attention, score_terms
from ..options.declaring import PathLike, Results, job
from ..options.shared import ModelOptions
from .ids import text_tokenizer

MAX_TOKENS = 256
MAX_LABELLED = 72
MAX_ORDER = 32


@dataclass(frozen=True)
class Recording:
    """One layer's attention [H, Q, K]. The terms are NaN at hidden keys."""

    weights: Tensor
    terms: dict[str, Tensor]


@dataclass
class InspectOptions(ModelOptions):
    text: Annotated[str, "The text to read."]
    _: KW_ONLY
    output_dir: Annotated[PathLike, "Where to write the pictures."] = "inspection"
    text_pair: Annotated[str | None, "A second text."] = None
    tgt_len: Annotated[int | None, "Tokens in the segment."] = None
    layer: Annotated[int, "The layer to draw, from 0."] = -1
    head: Annotated[int | None, "The head to draw, from 0. By default their mean."] = None
    order: Annotated[list[int] | None, "A factorization order, as positions from 0, for XLNet's two masks."] = None


@job(InspectOptions)
def inspect_model(options: InspectOptions) -> Results:
    """Draw one layer's attention from the last `tgt_len` tokens (by default half), with the rest as memory."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("inspect needs matplotlib. Install it, or this package's `plot` extra.") from None
    tokenizer, loaded = text_tokenizer(options.model, "inspect"), load_trained(AutoModel, options.model)
    tgt_len, layer, head, order = options.tgt_len, options.layer, options.head, options.order
    config, is_xlnet = loaded.config, loaded.config.model_type == "xlnet"
    inputs = tokenizer(options.text, options.text_pair, return_tensors="pt").to(loaded.device)
    tokens = inputs.tokens()
    if not 2 <= len(tokens) <= MAX_TOKENS:
        raise ValueError(f"The text must have 2 to {MAX_TOKENS} tokens to be drawn, and has {len(tokens)}.")
    if tgt_len is not None and tgt_len < 1:
        raise ValueError(f"tgt_len must be at least 1, not {tgt_len}.")
    remembered = len(tokens) // 2 if tgt_len is None else max(0, len(tokens) - tgt_len)
    recordings = record_attention(loaded, inputs, remembered)
    if not -len(recordings) <= layer < len(recordings) or not 0 <= (head or 0) < config.n_head:
        raise ValueError(f"The model has layers 0 to {len(recordings) - 1} and heads 0 to {config.n_head - 1}.")
    chosen, heads = recordings[layer], slice(None) if head is None else slice(head, head + 1)
    title = f"Layer {layer % len(recordings)}, " + ("mean of all heads" if head is None else f"head {head}")
    axes = {"keys": tokens, "queries": tokens[remembered:], "remembered": remembered}

    figures = {"attention": Figure(figsize=(10, 5.5), layout="constrained")}
    _heat_map(figures["attention"].subplots(), chosen.weights[heads].mean(0), f"{title}: attention", "Blues", **axes)
    figures["terms"] = Figure(figsize=(10, 4 * len(chosen.terms)), layout="constrained")
    # Softmax ignores what a row's keys share, so each row is centred.
    centred = {name: (term - term.nanmean(dim=-1, keepdim=True))[heads].mean(0) for name, term in chosen.terms.items()}
    limit = max(float(term.nan_to_num().abs().max()) for term in centred.values()) or 1.0
    for panel, (name, term) in zip(figures["terms"].subplots(len(centred)), centred.items(), strict=True):
        _heat_map(panel, term, f"{title}: {name} term", "RdBu_r", **axes, vmin=-limit, vmax=limit)
    if is_xlnet:
        figures["masks"] = Figure(figsize=(9, 4.6), layout="constrained")
        _draw_masks(figures["masks"], tokens, order or [p for p in (2, 1, 3, 0) if p < len(tokens)])
    elif order:
        raise ValueError("Only XLNet has a factorization order.")

    Path(options.output_dir).mkdir(parents=True, exist_ok=True)
    paths = [Path(options.output_dir, f"{name}.png") for name in figures]
    for path, figure in zip(paths, figures.values(), strict=True):
        figure.savefig(path, dpi=90)
    on_memory = float(chosen.weights[heads, :, :remembered].sum(dim=-1).mean())
    return {
        "tokens": len(tokens),
        "memory": remembered,
        "attention_on_memory": on_memory,
        "files": list(map(str, paths)),
    }


@torch.no_grad()
def record_attention(model: Any, inputs: Any, remembered: int) -> list[Recording]:
    """Read the first `remembered` tokens into the memory, and record each layer on the rest."""
    recordings: list[Recording] = []

    def recording_attention(
        queries: Tensor, keys: Tensor, values: Tensor, *others: Any
    ) -> tuple[Tensor, Tensor | None]:
        result, weights = naive_attention(queries, keys, values, *others)
        assert weights is not None
        terms = score_terms(queries, keys, *others[:-1])
        terms = {
            name: term[..., -weights.shape[-1] :].masked_fill(weights == 0, torch.nan) for name, term in terms.items()
        }
        recordings.append(
            Recording(weights[0].float().cpu(), {name: term[0].float().cpu() for name, term in terms.items()})
        )
        return result, weights

    # Keep all of the text, and nothing before it, whatever the config says.
    layers = model.layer if model.config.model_type == "xlnet" else model.layers
    options = {"mem_len": -1, "use_cache": True, "segment_len": -1}
    if model.config.model_type == "xlnet":
        options |= {"reuse_len": 0, "bi_data": False}
    mems = model(**{k: v[:, :remembered] for k, v in inputs.items()}, **options).mems if remembered else None
    hooks = [
        layer.register_forward_pre_hook(lambda _, args: (*args[:-1], replace(args[-1], kernel=recording_attention)))
        for layer in layers
    ]
    try:
        model(**{name: value[:, remembered:] for name, value in inputs.items()}, mems=mems, **options)
    finally:
        for hook in hooks:
            hook.remove()
    return recordings


def _heat_map(
    panel: Any,
    values: Tensor,
    title: str,
    colours: str,
    keys: Sequence[str],
    queries: Sequence[str],
    remembered: int,
    **scale: float,
) -> None:
    panel.figure.colorbar(panel.imshow(values, cmap=colours, aspect="auto", **scale), pad=0.01)
    panel.set(title=title, xlabel="Key (memory left of the line)" if remembered else "Key", ylabel="Query")
    if remembered:
        panel.axvline(remembered - 0.5, color="black", linewidth=1)
    if len(keys) <= MAX_LABELLED:
        _label(panel, keys, queries)


def _label(panel: Any, keys: Sequence[str], queries: Sequence[str]) -> None:
    style = {"fontsize": 8, "parse_math": False}
    panel.set_xticks(range(len(keys)), [key.replace("▁", "") for key in keys], rotation=90, **style)
    panel.set_yticks(range(len(queries)), [query.replace("▁", "") for query in queries], **style)


def _draw_masks(figure: Any, tokens: Sequence[str], order: list[int]) -> None:
    count = len(order)
    if sorted(order) != list(range(count)) or count > min(len(tokens), MAX_ORDER):
        raise ValueError(
            f"The order must list the first positions, each once, and at most {min(len(tokens), MAX_ORDER)}."
        )
    ranks = torch.tensor(order).argsort()
    content = Mask(0, count, torch.device("cpu"), perm_mask=(ranks[:, None] <= ranks)[None])
    names = [f"{tokens[position]} ({position})" for position in range(count)]
    streams = {
        "Content stream: sees itself": content,
        "Query stream: does not": content.for_queries_at(None, sees_self=False),
    }
    for panel, (title, mask) in zip(figure.subplots(1, 2), streams.items(), strict=True):
        visible = mask.visible(ALL, ALL)
        assert visible is not None
        panel.imshow(visible[0], cmap="Blues", vmin=0, vmax=1.4)
        panel.set(title=title, xlabel="Key (blue is visible)", ylabel="Query")
        _label(panel, names, names)
    figure.suptitle("Factorization order " + " → ".join(map(str, order)))
