"""Generating and scoring text, with the memory."""

from typing import Any

import numpy as np

from ...tokenization.word_joining import join_words
from .base import Arrays, ExportedModel, log_softmax


class Predictor(ExportedModel):
    def generate(
        self, prompt: str, max_new_tokens: int = 20, temperature: float = 0.0, top_k: int = 40
    ) -> dict[str, Any]:
        """Continue a prompt. A temperature of 0 takes the likeliest token, and any other draws among the `top_k`."""
        ids, outputs = self.tokenizer.encode(prompt, add_special_tokens=False).ids, None
        if not ids:
            raise ValueError("The prompt is empty.")
        prompt_len = len(ids)
        for _ in range(max_new_tokens):
            outputs = self.step(ids[-1:] if outputs else ids, outputs)
            logits = outputs["logits"][-1]
            best = np.argpartition(-logits, min(top_k, len(logits)) - 1)[:top_k]
            noise = np.random.default_rng().gumbel(size=len(best))  # Adding it draws from the softmax.
            ids.append(int(best[np.argmax(logits[best] + temperature * noise)]))
        before, whole = self.decode(ids[:prompt_len]), self.decode(ids)
        return {"text": prompt + whole[len(before) :], "continuation": whole[len(before) :], "ids": ids[prompt_len:]}

    def decode(self, ids: list[int]) -> str:
        if self.settings["joins_words"]:
            return join_words(filter(None, map(self.tokenizer.id_to_token, ids)))
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def step(self, ids: list[int], previous: Arrays | None) -> Arrays:
        """Read more tokens, in the segments that the model knows. The last row of `logits` predicts the next one."""
        size, outputs = self.settings["prompt_segment_len"], previous
        if size and not self.settings["has_memory"]:  # Such a model has never seen more than one segment.
            ids, kept = ids[-size:], slice(-max(size - 1, 1), None)
            outputs = previous and {name: previous[name][:, kept] for name in ("new_mems", "new_mems_mask")}
        for segment in np.split(np.array(ids, np.int64), range(size, len(ids), size) if size else []):
            inputs = {"input_ids": segment, "target_positions": np.array([len(segment)], np.int64)}
            outputs = self.run(inputs | {"perm_mask": np.zeros((len(segment), len(segment)), bool)}, outputs)
        return outputs or {}

    def score(self, text: str) -> dict[str, Any]:
        """The log-probability of a text of any length, read from left to right."""
        ids = np.array(self.tokenizer.encode(text, add_special_tokens=False).ids, np.int64)
        start_token, step = self.settings["start_token"], self.settings["segment_len"]
        # Transformer-XL predicts a token from the position before it. XLNet predicts it in place, without seeing it.
        read = ids if start_token is None else np.insert(ids, 0, start_token)[:-1]
        outputs, log_probs = None, []
        for start in range(0, len(ids), step):
            segment = read[start : start + step]
            places = np.arange(len(segment), dtype=np.int64)
            inputs = {"input_ids": segment, "target_positions": places, "perm_mask": places[:, None] <= places}
            outputs = self.run(inputs, outputs if self.settings["has_memory"] else None)
            log_probs += log_softmax(outputs["logits"])[places, ids[start : start + step]].tolist()
        return {"log_prob": sum(log_probs), "tokens": len(ids), "token_log_probs": log_probs}
