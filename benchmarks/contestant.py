"""One implementation on one workload, in a process of its own. `speed.py` sends it a word at a time.

This file also runs under transformers 4.37.2, where this package is not installed, and under its last release.
"""

import json
import statistics
import sys
import time
import warnings
from contextlib import redirect_stdout
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import PeakMemory, TokenClock
from profiling import profile
from runtimes import in_runtime

RUNTIMES = ("onnxruntime", "openvino")


class Contestant:
    def __init__(self, folder: Path, variant: str) -> None:
        self.work = torch.load(folder / "work.pt")
        library: Any = transformers
        if variant not in ("peer", "compiled", "gpt2", *RUNTIMES):
            import transformers_xl as library
        if variant == "gpt2":
            self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**self.work["gpt2"])).eval()
        else:
            self.model = getattr(library, self.work["model_class"]).from_pretrained(folder)
        for parameter in self.model.parameters():  # Out of the memory-mapped file, so that no run pays for reading it.
            parameter.data = parameter.data.clone()
        if variant.endswith("int8"):
            self.model = library.quantize(self.model)
        if self.work["setup"] == "lora":
            import peft  # noqa: PLC0415

            # Stock XLNet has no module for its attention's projections, so these are the ones that both can adapt.
            peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["layer_1", "layer_2"]), self.model)
        if self.work["setup"] == "checkpointing" and self.model.supports_gradient_checkpointing:
            self.model.gradient_checkpointing_enable()
        self.in_runtime = (
            in_runtime(variant, self.model, self.work["batches"][0], folder) if variant in RUNTIMES else None
        )
        if variant == "compiled":  # Layer by layer, which compiles once for all of them.
            base = self.model.transformer if hasattr(self.model, "transformer") else self.model
            for layer in base.layer if hasattr(base, "layer") else base.layers:
                layer.compile()
        torch.set_grad_enabled(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.mems: Any = self.work.get("mems")
        self.memory = PeakMemory()

    def output(self) -> torch.Tensor:
        """What must agree between implementations: the first batch's result, without dropout."""
        if self.work["kind"] == "generation":
            return self._generate(1).first_scores
        if self.in_runtime:
            return self.in_runtime()
        with torch.compiler.set_stance("force_eager" if self.work["kind"] == "training" else "default"):
            output = self.model.eval()(**self.work["batches"][0], mems=self.mems)
        return (output.loss if "labels" in self.work["batches"][0] else output[0]).float()

    def run(self) -> float:
        """Seconds for one batch, or for one generated token."""
        if self.work["kind"] == "generation":
            times = self._generate(self.work["new_tokens"] + 1).times
            return statistics.median(later - earlier for earlier, later in pairwise(times))
        training, started = self.work["kind"] == "training", time.perf_counter()
        if self.in_runtime:
            self.in_runtime()
            return time.perf_counter() - started
        self.model.train(training)
        for batch in self.work["batches"]:
            with torch.set_grad_enabled(training):
                output = self.model(**batch, mems=self.mems)
            self.mems = output.mems if self.work["carries_memory"] else None
            if training:
                output.loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
        return (time.perf_counter() - started) / len(self.work["batches"])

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
        """Of one batch, or of one generated token."""
        if self.work["kind"] != "generation":
            result = profile(self.run, repeats=len(self.work["batches"]))
            is_one_token = self.work["batches"][0]["input_ids"].numel() == 1
            return result | ({"bytes": self._bytes_of_a_step(self.mems)} if is_one_token else {})
        from transformers_xl.modeling.fast.plan import Generation  # noqa: PLC0415

        prompt, mems = self.work["batches"][0]["input_ids"], None
        step = partial(self.model.prepare_inputs_for_generation, prompt, generation=Generation(self.model.base_model))

        def next_tokens() -> None:
            nonlocal mems
            for _ in range(5):
                mems = self.model(**step(mems=mems)).mems

        next_tokens()
        return profile(next_tokens, repeats=5) | {"bytes": self._bytes_of_a_step(mems)}

    def _bytes_of_a_step(self, mems: Any) -> int:
        """It reads each layer's weights, the output layer, and the keys, values and position keys of the memory."""
        weights = [p for name, p in self.model.named_parameters(remove_duplicate=False) if "word_emb" not in name]
        read = sum(p.nbytes for p in weights if p.dim() > 1) + 3 * sum(states.nbytes for states in mems)
        config = self.model.config  # The weights of the position keys are not read.
        return read - 4 * config.n_layer * config.d_model * config.n_head * config.d_head


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder, variant = Path(sys.argv[1]), sys.argv[2]
    with redirect_stdout(sys.stderr):
        contestant = Contestant(folder, variant)
    if variant.endswith("bfloat16"):
        torch.autocast("cpu", torch.bfloat16).__enter__()
    for word in map(str.strip, sys.stdin):
        if word == "output":
            torch.save(contestant.output(), folder / f"{variant}.pt")
        answer = {"run": contestant.run, "profile": contestant.profile, "memory": lambda: contestant.memory.extra}
        print(json.dumps(answer[word]() if word in answer else None), flush=True)


if __name__ == "__main__":
    main()
