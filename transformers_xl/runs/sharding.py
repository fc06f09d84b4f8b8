"""What FSDP and DeepSpeed need besides Trainer's own support for them."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.modeling_layers import GradientCheckpointingLayer

from ..integrations.linear_format import attention_modules
from ..modeling.xlnet.projections import use_linear_layers, use_parameters
from .families import FAMILIES, family_of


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


class ShardingTrainer(Trainer):
    """An engine changes the model that it trains. So an ordinary copy, with all weights, is evaluated and saved."""

    resumes_linear_format = False
    """Whether the run began when XLNet's projections were linear layers."""
    _skeleton: Any = None
    """The model as it was before an engine took it, without its weights."""

    def create_accelerator_and_postprocess(self) -> None:
        """Asked for FSDP on CPUs, accelerate would run DDP without a word, although torch can shard there."""
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        if state.distributed_type == DistributedType.MULTI_CPU and os.environ.get("ACCELERATE_USE_FSDP") == "true":
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args or {})
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.is_fsdp_enabled = True
        if self.is_fsdp_enabled and not self.accelerator.is_fsdp2:
            raise ValueError("Only FSDP 2 is supported. Set fsdp_version: 2 in accelerate's config.")
        if self.is_fsdp_enabled and state.fsdp_plugin.activation_checkpointing:
            raise ValueError("fsdp_activation_checkpointing is not supported. Use --gradient-checkpointing instead.")

    def _prepare_for_training(self, *args: object, **kwargs: object) -> object:
        model: Any = self.model
        prepare: Callable[..., Any] = super()._prepare_for_training
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            for attention in attention_modules(model).values() if self.resumes_linear_format else ():
                use_linear_layers(attention)  # The engines match saved tensors by name and shape.
            self._skeleton = self._skeleton or _copy_with(model, lambda _, weight: weight.new_empty(0))
        if not self.is_fsdp_enabled or family_of(model.config) not in FAMILIES:
            return prepare(*args, **kwargs)
        # accelerate would shard the embedding and the softmax apart, but they share weights.
        layers = {type(module).__name__ for module in model.modules() if isinstance(module, GradientCheckpointingLayer)}
        self.accelerator.state.fsdp_plugin.transformer_cls_names_to_wrap = sorted(layers)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # Nothing writes to those views.
        model.get_input_embeddings = model.get_output_embeddings = lambda: None
        try:
            return prepare(*args, **kwargs)
        finally:
            del model.get_input_embeddings, model.get_output_embeddings

    def _ordinary_model(self, device: torch.device | str) -> Any:
        if self._skeleton is None:
            return self.model
        trained = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

        def whole(name: str, empty: Tensor) -> Tensor:
            return _gathered(trained.get_parameter(name), self.args.device).to(device, empty.dtype)

        model = _copy_with(self._skeleton, whole).to(device)
        for attention in attention_modules(model).values():
            use_parameters(attention)
        return model

    @contextmanager
    def _without_engine(self, device: torch.device | str) -> Iterator[None]:
        trained, self.model = self.model, self._ordinary_model(device)
        try:
            yield
        finally:
            self.model = trained

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Each forward pass of a sharded model waits for all processes, but their shares of a data set may differ."""
        with self._without_engine(self.args.device):
            return super()._evaluate(*args, **kwargs)

    def unshard(self) -> None:
        """After training, go on with an ordinary model in every process, which can be changed like any other."""
        self.model, self._skeleton = self._ordinary_model(self.args.device), None
        self.is_fsdp_enabled = self.is_deepspeed_enabled = False
        unset_hf_deepspeed_config()  # Or ZeRO 3 would shard every model that this process loads from now on.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._skeleton is None:
            return super().save_model(output_dir, _internal_call)
        with self._without_engine("cpu"):
            self._save(output_dir)
