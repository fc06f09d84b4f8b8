"""Running a job on a model that the user has loaded, and leaving that model as it was."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import wraps
from typing import Any

from accelerate.utils import extract_model_from_parallel
from torch import nn
from transformers import PreTrainedModel

from ..modeling.xlnet.pretrained import XLNetPreTrainedModel
from ..options.declaring import Own, PathLike, Results
from .models import load_config, load_tokenizer

_IN_USE = threading.RLock()
"""A job changes its model's config and its tokenizer's truncation, so the threads of a server take turns."""


def unwrapped(model: Any) -> Any:
    """The model inside PEFT's, DDP's or `torch.compile`'s wrapper. Only its own `forward` names its inputs."""
    if isinstance(model, nn.Module):
        model = extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("A prompt-tuning adapter cannot be used here. LoRA and others inside the layers can.")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"The model must be a folder, a Hub id or a PreTrainedModel, not a {type(model).__name__}.")
    if model.config.model_type == "xlnet" and not isinstance(model, XLNetPreTrainedModel):
        raise ValueError(
            f"This is transformers' own {type(model).__name__}, whose answers depend on the padding. Load it with "
            "the class of that name from transformers_xl, or with an Auto class after importing transformers_xl."
        )
    return model


def takes_loaded_model(job: Callable[[Own], Results]) -> Callable[[Own], Results]:
    """Lets a job's option `model` be a loaded model, whose config the job may then change."""

    @wraps(job)
    def run(options: Any) -> Results:
        if isinstance(options.model, (str, os.PathLike)):
            return job(options)
        with _IN_USE, _restored(unwrapped(options.model)) as options.model:
            return job(options)

    return run


@contextmanager
def _restored(model: Any) -> Iterator[Any]:
    fields, modes = dict(vars(model.config)), {module: module.training for module in model.modules()}
    # The config names the class that the weights were saved from, which may have had another head.
    model.config.architectures = [
        next((cls for cls in type(model).__mro__ if "For" in cls.__name__), type(model)).__name__
    ]
    try:
        yield model
    finally:
        vars(model.config).clear()
        vars(model.config).update(fields)
        for module, is_training in modes.items():
            module.training = is_training


def config_of(model: PathLike | nn.Module) -> Any:
    return model.config if isinstance(model, nn.Module) else load_config(model)


def tokenizer_for(model: Any, tokenizer: Any) -> Any:
    """The given tokenizer, or else the one that is saved with the model."""
    if isinstance(tokenizer, str | os.PathLike | None):
        name = tokenizer or getattr(model, "name_or_path", model)
        if not name:
            raise ValueError("This model was not loaded from a folder or the Hub, so pass its tokenizer too.")
        return load_tokenizer(str(name))
    return deepcopy(tokenizer) if tokenizer.pad_token is None else tokenizer  # It will be given one.
