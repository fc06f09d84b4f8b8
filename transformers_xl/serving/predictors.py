"""The code of an exported folder. It has a copy of what these classes use, which needs no PyTorch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tokenizers

from ..inference.ids import BareIds
from ..tasks.kinds.formats import Feature, for_users
from ..tokenization.unknown_tokens import UnknownTokens
from ..tokenization.word_rules import join_words

Arrays = dict[str, Any]


class ExportedModel:
    def __init__(self, folder: str | Path) -> None:
        self.settings = json.loads(Path(folder, "config.json").read_bytes())["serving"]
        self.tokenizer = self.load_tokenizer(str(Path(folder, "tokenizer.json")))
        self.unknown = UnknownTokens(*self.settings["unknown"])
        self.graph = self.load(str(Path(folder, "model.onnx")))

    def load_tokenizer(self, path: str) -> Any:
        if not tokenizers.__version__.startswith("0."):
            raise ImportError('Run: pip install "tokenizers<1". Version 1 gives no offsets, and has another API.')
        return tokenizers.Tokenizer.from_file(path)

    def load(self, path: str) -> Callable[[Arrays], Arrays]:
        """A function from the graph's inputs to its outputs. Override this for another runtime, or a GPU."""
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    def run(self, inputs: Arrays, previous: Arrays | None = None) -> Arrays:
        """The outputs for one row. A graph with memory goes on from its `previous` outputs."""
        batch = {name: np.asarray(row)[None] for name, row in inputs.items() if name in self.settings["inputs"]}
        batch.setdefault("attention_mask", np.ones_like(batch["input_ids"]))
        if shape := self.settings.get("mems_shape"):
            batch["mems"] = previous["new_mems"] if previous else np.zeros(shape, np.float32)
            batch["mems_mask"] = previous["new_mems_mask"] if previous else np.zeros((1, shape[1]), bool)
        return {name: array if "mems" in name else array[0] for name, array in self.graph(batch).items()}


class TaskPredictor(ExportedModel):
    """Encodes and decodes with the same code as the `predict` command."""

    format_class: Any

    def predict(self, *texts: Any, **named: Any) -> dict[str, Any]:
        """The prediction for one example, whose fields are the arguments."""
        format = self.format_class(
            **self.settings["format"], tokenize=self.tokenizer.encode_batch, unknown=self.unknown
        )
        example = format.example_class(*texts, **named)
        if format.blank(example):
            raise ValueError("The text is empty.")
        (features,), (is_unknown,) = format.encode([example]), format.are_unknown([example])
        outputs = [
            self.read_segments(own) if "closing_len" in self.settings else self.run(own.inputs) for own in features
        ]
        return for_users(format.predict(example, features, outputs), is_unknown)

    def read_segments(self, document: Feature) -> Arrays:
        """What the model does in PyTorch. A class gets its highest logit in any segment, and a number the mean."""
        length = len(document.inputs["input_ids"])
        body, closing = np.split(np.arange(length), [length - self.settings["closing_len"]])
        step = self.settings["format"]["max_length"] - len(closing)
        outputs, by_segment, lengths = None, [], []
        for segment in np.split(body, range(step, len(body), step)):
            outputs = self.run(
                {name: row[np.append(segment, closing)] for name, row in document.inputs.items()}, outputs
            )
            by_segment.append(outputs["logits"])
            lengths.append(max(len(segment), 1))
        logits = np.average(by_segment, 0, lengths) if self.settings["pools_mean"] else np.max(by_segment, 0)
        return {"logits": logits, "segment_logits": np.array(by_segment), "segment_lengths": np.array(lengths)}


class LanguagePredictor(ExportedModel):
    """Generates and scores text, with the memory."""

    def generate(
        self, prompt: str, max_new_tokens: int = 20, temperature: float = 0.0, top_k: int = 40
    ) -> dict[str, Any]:
        """Continue a prompt. A temperature of 0 takes the likeliest token, and any other draws among the `top_k`."""
        ids, outputs = self.encode(prompt), None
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

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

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
        ids = np.array(self.encode(text), np.int64)
        self.unknown.check(unknown := self.unknown.share_in(text, ids.tolist()), "this text")
        start_token, step = self.settings["start_token"], self.settings["segment_len"]
        # Transformer-XL predicts a token from the position before it. XLNet predicts it in place, without seeing it.
        read = ids = ids if start_token is None else np.insert(ids, 0, start_token)
        if "perm_mask" not in self.settings["inputs"]:
            read, ids = ids[:-1], ids[1:]
        outputs, log_probs = None, []
        for start in range(0, len(ids), step):
            segment = read[start : start + step]
            places = np.arange(len(segment), dtype=np.int64)
            inputs = {"input_ids": segment, "target_positions": places, "perm_mask": places[:, None] <= places}
            outputs = self.run(inputs, outputs if self.settings["has_memory"] else None)
            logits = outputs["logits"] - outputs["logits"].max(axis=1, keepdims=True)
            log_probs += (logits[places, ids[start : start + step]] - np.log(np.exp(logits).sum(axis=1))).tolist()
        return {"log_prob": sum(log_probs), "tokens": len(ids), "token_log_probs": log_probs, "unknown": unknown}


class IdPredictor(LanguagePredictor):
    """For a model without a tokenizer. A prompt or a text is a list of ids, or a string such as `7 14 21`."""

    def load_tokenizer(self, path: str) -> Any:
        return BareIds(self.settings["vocab_size"])

    def encode(self, text: Any) -> list[int]:
        return list(self.tokenizer.encode(text))

    def generate(self, prompt: Any, *settings: Any, **named: Any) -> dict[str, Any]:
        return super().generate(self.decode(self.encode(prompt)), *settings, **named)
