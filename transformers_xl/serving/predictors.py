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
from ..tokenization.original_encoding import OriginalEncoder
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

    def tokenize(self, texts: list[Any], is_pretokenized: bool = False, add_special_tokens: bool = True) -> Any:
        options = {"is_pretokenized": is_pretokenized, "add_special_tokens": add_special_tokens}
        return self.tokenizer.encode_batch(texts, **options)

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


class OriginalTokens(ExportedModel):
    """Adds the steps of XLNet's tokenization that `tokenizer.json` cannot hold."""

    def load_tokenizer(self, path: str) -> Any:
        backend = super().load_tokenizer(path)
        state = OriginalEncoder.plain_state(json.loads(backend.to_str()) | {"post_processor": None})
        plain = tokenizers.Tokenizer.from_str(json.dumps(state))
        return OriginalEncoder(backend, lambda: plain, keeps_overflow=False, segmenter=None)


class TaskPredictor(ExportedModel):
    """Encodes and decodes with the same code as the `predict` command."""

    format_class: Any

    def predict(self, *texts: Any, **named: Any) -> Any:
        """The prediction for one example, whose fields are the arguments. With a list for each, a list of them."""
        format = self.format_class(**self.settings["format"], tokenize=self.tokenize, unknown=self.unknown)
        example = format.example_class(*texts, **named)
        if example.is_batch:
            if not all(isinstance(own, (list, tuple)) for own in (*texts, *named.values())):
                raise ValueError("To predict for several examples, pass a list for every argument.")
            rows = zip(*texts, *named.values(), strict=True)
            examples = [
                format.example_class(*row[: len(texts)], **dict(zip(named, row[len(texts) :], strict=True)))
                for row in rows
            ]
            return [self.predict_one(format, own) for own in examples]
        if format.blank(example):
            raise ValueError("The text is empty.")
        return self.predict_one(format, example)

    def predict_one(self, format: Any, example: Any) -> dict[str, Any]:
        (is_unknown,) = format.are_unknown([example])
        if blank := format.blank(example):
            return for_users(blank, is_unknown)
        (features,) = format.encode([example])
        return for_users(format.predict(example, features, list(map(self.read, features))), is_unknown)

    def read(self, feature: Feature) -> Arrays:
        """A model with memory reads a long document in segments, each between the text's special tokens."""
        length, segment_len = feature.inputs["input_ids"].shape[-1], self.settings["format"]["max_length"]
        if "repeated_tokens" not in self.settings or length <= segment_len:
            return {name: array for name, array in self.run(feature.inputs).items() if "mems" not in name}
        first, last = self.settings["repeated_tokens"]
        opening, body, closing = np.split(np.arange(length), [first, length - last])
        segments = np.split(body, range(step := segment_len - first - last, len(body), step))
        outputs, logits = None, []
        for segment in segments:
            positions = np.concatenate([opening, segment, closing])
            outputs = self.run({name: row[positions] for name, row in feature.inputs.items()}, outputs)
            logits.append(outputs["logits"])
        return {"segment_logits": np.array(logits), "segment_lengths": np.array(list(map(len, segments)))}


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
        return list(self.tokenize([text], add_special_tokens=False)[0].ids)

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
