"""One implementation on one workload, in a process of its own. `speed.py` sends it a word at a time.

This file also runs under transformers 4.37.2, where this package is not installed.
"""

import json
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import PeakMemory, TokenClock
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

NEW_TOKENS = 6
OPERATIONS = {
    "dense products": ("aten::mm", "aten::addmm", "mkldnn::_linear_pointwise"),
    "attention products": ("aten::bmm", "aten::_scaled_dot_product_flash_attention_for_cpu"),
    "dropout draws": ("aten::random_",),
    "optimizer": ("aten::_fused_adamw_",),
}


class Contestant:
    def __init__(self, folder: Path, variant: str) -> None:
        self.work = torch.load(folder / "work.pt")
        library: Any = transformers
        if variant not in ("peer", "compiled"):
            import transformers_xl as library
        torch.backends.mkldnn.enabled = variant != "plain"
        self.model = getattr(library, self.work["model_class"]).from_pretrained(folder)
        for parameter in self.model.parameters():  # Out of the memory-mapped file, so that no run pays for reading it.
            parameter.data = parameter.data.to(torch.bfloat16 if variant == "bfloat16" else torch.float32, copy=True)
        if variant == "int8":
            self.model = torch.ao.quantization.quantize_dynamic(self.model, {torch.nn.Linear})
        if variant == "compiled":
            self.model.forward = torch.compile(self.model.forward, dynamic=len(self.work["batches"]) > 1 or None)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.mems: Any = self.work.get("mems")
        self.memory = PeakMemory()

    def output(self) -> torch.Tensor:
        """What must agree between implementations: the first batch's result, without dropout."""
        if self.work["kind"] == "generation":
            return self._generate(1).first_scores
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager" if self.work["kind"] == "training" else "default"),
        ):
            output = self.model.eval()(**self.work["batches"][0], mems=self.mems)
        return (output.loss if "labels" in self.work["batches"][0] else output[0]).float()

    def run(self) -> float:
        """Seconds for all batches, or for one generated token."""
        if self.work["kind"] == "generation":
            times = self._generate(NEW_TOKENS + 2).times
            return (times[-1] - times[1]) / NEW_TOKENS
        training, started = self.work["kind"] == "training", time.perf_counter()
        self.model.train(training)
        for batch in self.work["batches"]:
            with torch.set_grad_enabled(training):
                output = self.model(**batch, mems=self.mems)
            self.mems = output.mems if self.work["carries_memory"] else None
            if training:
                output.loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
        return time.perf_counter() - started

    def _generate(self, tokens: int) -> TokenClock:
        clock = TokenClock()
        self.model.generate(
            self.work["batches"][0]["input_ids"],
            max_new_tokens=tokens,
            do_sample=False,
            eos_token_id=-1,
            pad_token_id=0,
            logits_processor=transformers.LogitsProcessorList([clock]),
        )
        return clock

    def profile(self) -> dict[str, Any]:
        """Where one run's time goes, and the floating-point operations of its matrix products."""
        with torch.profiler.profile() as profiler:
            self.run()
        times: Counter[str] = Counter()
        for event in profiler.key_averages():
            times[next((name for name, ops in OPERATIONS.items() if event.key in ops), "other")] += (
                event.self_cpu_time_total
            )
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        counted = {attention: lambda queries, keys, values, *_, **__: sdpa_flop_count(queries, keys, values)}
        with (
            torch.backends.mkldnn.flags(enabled=False),
            FlopCounterMode(display=False, custom_mapping=counted) as counter,
        ):
            self.run()
        return {
            "shares": {name: time / times.total() for name, time in times.items()},
            "flops": counter.get_total_flops(),
        }


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    folder, variant = Path(sys.argv[1]), sys.argv[2]
    contestant = Contestant(folder, variant)
    for word in map(str.strip, sys.stdin):
        if word == "output":
            torch.save(contestant.output(), folder / f"{variant}.pt")
        answer = {"run": contestant.run, "profile": contestant.profile, "memory": lambda: contestant.memory.extra}
        print(json.dumps(answer[word]() if word in answer else None), flush=True)


if __name__ == "__main__":
    main()
