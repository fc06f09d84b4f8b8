"""Score a language model with EleutherAI's lm-eval (`pip install lm-eval`), in the way that `evaluate` scores it.

python examples/lm_eval_harness.py --model model --tasks wikitext lambada_openai

lm-eval's own `hf` model reads a text in windows without memory, drops its line ends, and takes XLNet to be causal.
"""

import argparse

import lm_eval
import torch
from lm_eval.api.model import LM
from transformers import AutoModelForCausalLM, AutoTokenizer

from transformers_xl import Corpus, MemoryCarrier, NextTokenObjective, Streams


class WithMemory(LM):
    def __init__(self, name):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
        config = self.model.config
        config.update(getattr(config, "evaluation", None) or {})
        config.mem_len = 384 if config.mem_len is None else config.mem_len
        self.objective = NextTokenObjective(getattr(config, "tgt_len", None) or 128, model_type=config.model_type)

    @torch.no_grad()
    def read(self, corpus):
        """For each token but the first: its log-probability, and whether it was the likeliest."""
        carrier, log_probs, were_likeliest = MemoryCarrier(), [], []
        for batch in Streams(corpus, self.objective, batch_size=1):
            batch = {
                name: part.to(self.model.device) if torch.is_tensor(part) else part for name, part in batch.items()
            }
            output = carrier(self.model, batch | ({"output_logits": True} if "output_logits" in batch else {}))
            log_probs += (-output.losses[0]).tolist()
            were_likeliest += (output.logits.argmax(dim=-1) == batch.get("shift_labels", batch.get("labels")))[
                0
            ].tolist()
        return log_probs, were_likeliest

    def loglikelihood_rolling(self, requests):
        corpora = (Corpus.from_dataset([{"text": request.args[0]}], self.tokenizer) for request in requests)
        return [sum(self.read(corpus)[0]) for corpus in corpora]

    def loglikelihood(self, requests):
        results = []
        for context, continuation in (request.args for request in requests):
            before, whole = self.tokenizer(
                [context.rstrip(), context + continuation], add_special_tokens=False
            ).input_ids
            start = self.tokenizer.eos_token_id or self.tokenizer.bos_token_id or 0
            log_probs, were_likeliest = self.read(Corpus.from_ids([start, *whole]))
            results.append((sum(log_probs[len(before) :]), all(were_likeliest[len(before) :])))
        return results

    def generate_until(self, requests):
        raise NotImplementedError("For tasks that generate, use lm-eval's own `hf` model.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--tasks", nargs="+", required=True)
    arguments = parser.parse_args()
    print(lm_eval.simple_evaluate(WithMemory(arguments.model), tasks=arguments.tasks)["results"])
