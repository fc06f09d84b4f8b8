"""From a text's logits to its class, classes or number."""

from typing import Any

import numpy as np

from .base import Arrays, log_softmax


def decide(logits: Any, settings: Arrays) -> dict[str, Any]:
    if settings["kind"] == "regression":
        mean, spread = settings["scale"]
        return {"label": mean + spread * float(logits[0])}
    if settings["kind"] == "multi-label":
        scores = dict(zip(settings["labels"], np.exp(-np.logaddexp(0, -logits)).tolist(), strict=True))
        return {"labels": [label for label, score in scores.items() if score > settings["threshold"]], "scores": scores}
    scores = dict(zip(settings["labels"], np.exp(log_softmax(logits)).tolist(), strict=True))
    label = settings["labels"][logits.argmax()]
    return {"label": label, "score": scores[label], "scores": scores}
