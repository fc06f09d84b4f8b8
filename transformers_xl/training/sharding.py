"""What FSDP and DeepSpeed need besides Trainer's own support for them."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from typing import Any, cast

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.modeling_layers import GradientCheckpointingLayer

from ..loading.models import FAMILIES, family_of
from ..modeling.xlnet.model import attention_modules
from ..modeling.xlnet.projections import use_parameters


def local_shard(weight: Any) -> Tensor:
    """The part of a weight that this process holds: under FSDP, under ZeRO 3, or else all of it."""
    shard: Tensor = weight.to_local() if hasattr(weight, "to_local") else getattr(weight, "ds_tensor", weight)
    return shard


def _gathered(weight: Tensor, device: torch.device) -> Tensor:
    """A whole weight. Every process must ask for it."""
    if hasattr(weight, "ds_tensor"):  # The user's DeepSpeed is running, so it is installed.
        with import_module("deepspeed").zero.GatheredParameters(weight):
            return weight.detach().clone()
    moved = weight.detach().to(device)
    return moved.full_tensor() if isinstance(moved, DTensor) else moved


def _copy_with(model: Any, replace: Callable[[str, Tensor], Tensor]) -> Any:
    """A copy of a model that has other weights, tied in the same way, and shares its config."""
    weights = model.named_parameters()
    copies: dict[int, object] = {id(old): nn.Parameter(replace(name, old), old.requires_grad) for name, old in weights}
    return deepcopy(model, copies | {id(model.config): model.config})


def check_fsdp(trainer: Trainer) -> None:
    """Asked for FSDP on CPUs, accelerate would run DDP without a word, although torch can shard there."""
    state = trainer.accelerator.state
    if state.distributed_type == DistributedType.MULTI_CPU and os.environ.get("ACCELERATE_USE_FSDP") == "true":
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args or {})
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        trainer.is_fsdp_enabled = True
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise ValueError("Only FSDP 2 is supported. Set fsdp_version: 2 in accelerate's config.")
    if trainer.is_fsdp_enabled and state.fsdp_plugin.activation_checkpointing:
        raise ValueError("fsdp_activation_checkpointing is not supported. Use --gradient-checkpointing instead.")


class Sharding:
    """An engine changes the model that it trains. So an ordinary copy, with all weights, is evaluated and saved."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.skeleton: Any = None
        """The model as it was before an engine took it, without its weights."""

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """While Trainer gives its model to an engine, if there is one."""
        trainer, model = self.trainer, cast(Any, self.trainer.model)
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            self.skeleton = self.skeleton or _copy_with(model, lambda _, weight: weight.new_empty(0))
        if not trainer.is_fsdp_enabled or family_of(model.config) not in FAMILIES:
            yield
            return
        # accelerate would shard the embedding and the softmax apart, but they share weights.
        layers = {type(module).__name__ for module in model.modules() if isinstance(module, GradientCheckpointingLayer)}
        trainer.accelerator.state.fsdp_plugin.transformer_cls_names_to_wrap = sorted(layers)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # Nothing writes to those views.
        model.get_input_embeddings = model.get_output_embeddings = lambda: None
        try:
            yield
        finally:
            del model.get_input_embeddings, model.get_output_embeddings

    @contextmanager
    def without_engine(self, device: torch.device | str) -> Iterator[None]:
        trained, self.trainer.model = self.trainer.model, self._ordinary_model(device)
        try:
            yield
        finally:
            self.trainer.model = trained

    def end(self) -> None:
        """After training, go on with an ordinary model in every process, which can be changed like any other."""
        self.trainer.model, self.skeleton = self._ordinary_model(self.trainer.args.device), None
        self.trainer.is_fsdp_enabled = self.trainer.is_deepspeed_enabled = False
        unset_hf_deepspeed_config()  # Or ZeRO 3 would shard every model that this process loads from now on.

    def _ordinary_model(self, device: torch.device | str) -> Any:
        if self.skeleton is None:
            return self.trainer.model
        trained = self.trainer.accelerator.unwrap_model(self.trainer.model, keep_torch_compile=False)

        def whole(name: str, empty: Tensor) -> Tensor:
            return _gathered(trained.get_parameter(name), self.trainer.args.device).to(device, empty.dtype)

        model = _copy_with(self.skeleton, whole).to(device)
        for attention in attention_modules(model).values():
            use_parameters(attention)
        return model
