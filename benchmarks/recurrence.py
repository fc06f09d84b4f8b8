"""Context fragmentation: Transformer-XL, the same without memory, and a vanilla Transformer, on equal bytes."""

import gzip
import math
from pathlib import Path
from typing import Any

import torch
from experiment import DEVICE, GROUP, finish, panels, parser
from tqdm.auto import tqdm
from transformers import GPT2Config, GPT2LMHeadModel, get_linear_schedule_with_warmup

import transformers_xl as xl

SMALL = {"layers": 3, "width": 128, "heads": 4, "length": 32, "batch": 32, "steps": 1500, "rate": 4e-3, "dropout": 0.0}
FULL = {
    "layers": 12,
    "width": 512,
    "heads": 8,
    "length": 512,
    "batch": 22,
    "steps": 400_000,
    "rate": 2.5e-4,
    "dropout": 0.1,
}


def build(name: str, size: dict[str, Any]) -> Any:
    width, heads, length, dropout = size["width"], size["heads"], size["length"], size["dropout"]
    if name == "vanilla":  # A wider feed-forward network makes up for the position keys' weights.
        dropouts = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": 0.0}
        shape = {"n_embd": width, "n_layer": size["layers"], "n_head": heads, "n_inner": width * 9 // 2}
        return GPT2LMHeadModel(
            GPT2Config(vocab_size=256, n_positions=length, bos_token_id=0, eos_token_id=0, **shape, **dropouts)
        )
    config = xl.TransfoXLConfig(
        vocab_size=256,
        d_model=width,
        d_embed=width,
        n_layer=size["layers"],
        n_head=heads,
        d_head=width // heads,
        d_inner=4 * width,
        div_val=1,
        pre_lnorm=True,
        dropout=dropout,
        same_length=False,
        zero_init_mems=False,
        tgt_len=length,
        mem_len=length * (name == "transfo-xl"),
        clamp_len=length,
        eos_token_id=None,
    )
    return xl.TransfoXLLMHeadModel(config)


def token_losses(model: Any, carrier: xl.MemoryCarrier, batch: dict[str, Any]) -> torch.Tensor:
    batch = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}
    if isinstance(model, GPT2LMHeadModel):
        logits = model(batch["input_ids"], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.mT, batch["shift_labels"], reduction="none")
    return carrier(model, batch).losses


def train(model: Any, corpus: xl.Corpus, size: dict[str, Any]) -> None:
    streams, carrier = xl.Streams(corpus, xl.NextTokenObjective(size["length"]), size["batch"]), xl.MemoryCarrier()
    optimizer = torch.optim.AdamW(model.parameters(), size["rate"], betas=(0.9, 0.98), fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, min(size["steps"] // 20, 4000), size["steps"])
    for step in tqdm(range(size["steps"]), disable=None):
        token_losses(model, carrier, streams[step % len(streams)]).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def bits_by_position(model: Any, corpus: xl.Corpus, length: int, mem_len: int | None = None) -> torch.Tensor:
    streams, carrier = xl.Streams(corpus, xl.NextTokenObjective(length, mem_len), 16), xl.MemoryCarrier()
    whole_segments = [token_losses(model.eval(), carrier, streams[step]) for step in range(len(streams) - 1)]
    return torch.cat(whole_segments).mean(dim=0).cpu() / math.log(2)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--enwik8", type=Path, required=True, help="enwik8 or its start, plain or gzipped")
    arguments = options.parse_args()
    size, runs = FULL if arguments.full else SMALL, arguments.runs
    text = arguments.enwik8.read_bytes()
    text = gzip.decompress(text) if arguments.enwik8.suffix == ".gz" else text
    runs.mkdir(parents=True, exist_ok=True)
    (runs / "train.txt").write_bytes(text[: len(text) * 97 // 100])
    (runs / "valid.txt").write_bytes(text[len(text) * 97 // 100 :])
    tokenizer = xl.TransfoXLTokenizer.from_text([], "byte")
    training, held_out = (xl.Corpus.from_file(runs / name, tokenizer) for name in ("train.txt", "valid.txt"))

    figure, (by_position, by_memory) = panels(2)
    results, length = {"size": size}, size["length"]
    lengths = [0, *(length * factor // 4 for factor in (1, 2, 4, 8, 16, 32))]
    for name, title in GROUP.items():
        torch.manual_seed(0)
        model = build(name, size).to(DEVICE)
        train(model, training, size)
        model.save_pretrained(runs / name)
        tokenizer.save_pretrained(runs / name)
        bits = bits_by_position(model, held_out, length)
        (line,) = by_position.plot(range(1, length + 1), bits, label=title)
        results[name] = {
            "parameters": model.num_parameters(),
            "bits": float(bits.mean()),
            "first": float(bits[0]),
            "last": float(bits[-1]),
        }
        if name == "vanilla":
            by_memory.axhline(bits.mean(), color=line.get_color())
            continue
        curve = {mem_len: float(bits_by_position(model, held_out, length, mem_len).mean()) for mem_len in lengths}
        by_memory.plot(range(len(lengths)), list(curve.values()), "o-", color=line.get_color())
        results[name]["by_memory"] = curve
    by_position.set(
        xlabel="Position in the segment", ylabel="Bits per byte", title="A segment's first bytes lack context"
    )
    by_position.legend()
    by_memory.set_xticks(range(len(lengths)), lengths)
    by_memory.set(
        xlabel=f"Memory in evaluation (trained with {length} or none)",
        ylabel="Bits per byte",
        title="Loss by memory length",
    )
    finish(runs, "recurrence", results, figure)


if __name__ == "__main__":
    main()
