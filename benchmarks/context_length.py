"""Relative effective context length of the models that `recurrence.py` trained, and the gain of dynamic evaluation."""

import math
from typing import Any

import torch
from experiment import DEVICE, GROUP, finish, panels, parser
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformers_xl as xl

HARDEST, MIN_GAIN = 0.1, 0.01


@torch.no_grad()
def losses_with_context(model: Any, windows: torch.Tensor, context: int) -> torch.Tensor:
    """The loss of each window's last token, given just the `context` tokens before it."""
    context = min(context, model.config.max_position_embeddings)
    losses = []
    for batch in windows.to(DEVICE).split(64):
        logits = model(batch[:, -context - 1 : -1], logits_to_keep=1, use_cache=False).logits[:, -1]
        losses.append(torch.nn.functional.cross_entropy(logits, batch[:, -1], reduction="none"))
    return torch.cat(losses).cpu()


def gains(losses: torch.Tensor, model: int) -> list[float]:
    """What each further step of context gains, for losses [models, contexts, tokens] (Dai et al., appendix C)."""
    result = []
    for context in range(losses.shape[1] - 1):
        baseline, hardest = losses[:, context].min(dim=0).values.topk(int(HARDEST * losses.shape[2]))
        longer = torch.minimum(baseline, losses[model, context + 1, hardest]).mean()
        result.append(1 - math.exp(longer - baseline.mean()))
    return result


def main() -> None:
    arguments = parser(__doc__).parse_args()
    runs = arguments.runs
    contexts, count = (range(128, 3073, 128), 20_000) if arguments.full else (range(8, 97, 8), 2000)
    corpus = xl.Corpus.from_file(runs / "valid.txt", AutoTokenizer.from_pretrained(runs / "transfo-xl"))
    starts = torch.linspace(0, len(corpus) - contexts[-1] - 1, count).long().tolist()
    windows = torch.stack([torch.from_numpy(corpus[start : start + contexts[-1] + 1]) for start in starts])
    models = [AutoModelForCausalLM.from_pretrained(runs / name).to(DEVICE) for name in GROUP]
    losses = torch.stack([torch.stack([losses_with_context(model, windows, c) for c in contexts]) for model in models])

    figure, (panel,) = panels(1)
    results: dict[str, Any] = {"tokens": count}
    for index, (name, title) in enumerate(GROUP.items()):
        curve = gains(losses, index)
        panel.plot(contexts[:-1], [100 * gain for gain in curve], "o-", label=title)
        length = next((context for context, gain in zip(contexts, curve, strict=False) if gain < MIN_GAIN), None)
        results[name] = {
            "effective_context": length or f"over {contexts[-2]}",
            "gains": [round(gain, 4) for gain in curve],
        }
    panel.axhline(100 * MIN_GAIN, color="grey", linestyle=":", label="1%")
    panel.set(
        xlabel="Context, bytes",
        ylabel=f"Gain from {contexts.step} more, %",
        title="Gain on the group's hardest tenth of tokens",
    )
    panel.legend()
    for dynamic in (False, True):
        scores = xl.evaluate_file(runs / "transfo-xl", runs / "valid.txt", tgt_len=128, dynamic=dynamic)
        results["dynamic_bits" if dynamic else "static_bits"] = scores["bits_per_token"]
    finish(runs, "context-length", results, figure)


if __name__ == "__main__":
    main()
