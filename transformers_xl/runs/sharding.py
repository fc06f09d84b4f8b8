"""What FSDP needs besides Trainer's own support for it."""

import os
import warnings
from collections.abc import Callable
from typing import Any, cast

from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import Trainer
from transformers.modeling_layers import GradientCheckpointingLayer

from ..integrations.linear_format import attention_modules
from ..modeling.xlnet.projections import to_form_of_parameters, use_linear_layers, use_parameters


def _hooks(module: nn.Module) -> dict[str, Any]:
    return {name: hooks.copy() for name, hooks in vars(module).items() if "_hooks" in name and isinstance(hooks, dict)}


class ShardingTrainer(Trainer):
    """Shards each layer apart and the rest together, evaluates with gathered weights, and saves an ordinary model."""

    resumes_linear_format = False
    """Whether the run began when XLNet's projections were linear layers."""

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

    def _prepare_for_training(self, *args: object, **kwargs: object) -> object:
        model: Any = self.model
        prepare: Callable[..., Any] = super()._prepare_for_training
        if self.is_fsdp_enabled and self.resumes_linear_format:  # FSDP matches saved tensors by name and shape.
            for attention in attention_modules(model).values():
                use_linear_layers(attention)
        self._unsharded = [(module, type(module), _hooks(module)) for module in model.modules()]
        if not self.is_fsdp_enabled or model.config.model_type not in ("transfo-xl", "xlnet"):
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

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Each forward pass of a sharded model waits for all processes, but their shares of a data set may differ."""
        sharded = self._sharded_modules()
        for module in sharded:
            module.set_reshard_after_forward(False, recurse=False)
            module.unshard()
        metrics = super()._evaluate(*args, **kwargs)
        for module in sharded:
            module.reshard()
        for module in sharded[1:]:  # The whole model's own weights are needed at once in the backward pass.
            module.set_reshard_after_forward(self.accelerator.state.fsdp_plugin.reshard_after_forward, recurse=False)
        return metrics

    def _sharded_modules(self) -> list[FSDPModule]:
        model: Any = self.model
        return [module for module in model.modules() if isinstance(module, FSDPModule)]

    def unshard(self) -> None:
        """After training, make the model an ordinary one in every process, so that it can be changed like any other."""
        if not self.is_fsdp_enabled:
            return
        for sharded in self._sharded_modules():
            sharded.reshard()
        whole: dict[DTensor, nn.Parameter] = {}
        for module, cls, hooks in self._unsharded:
            module.__class__ = cls
            vars(module).update(hooks)
            for name, weight in module._parameters.items():
                if isinstance(weight, DTensor):
                    if weight not in whole:
                        gathered = cast(DTensor, weight.detach().to(self.args.device)).full_tensor()
                        whole[weight] = nn.Parameter(gathered, weight.requires_grad)
                    module._parameters[name] = whole[weight]
        self.is_fsdp_enabled = False
        for attention in attention_modules(cast(nn.Module, self.model)).values():
            use_parameters(attention)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save an ordinary model folder, also of a sharded model. Every process must call it.

        Args:
            output_dir: Where to, by default the run's folder.
            _internal_call: Do not push, whatever the arguments say.
        """
        model: Any = self.model
        if not isinstance(model, FSDPModule):
            return super().save_model(output_dir, _internal_call)
        weights = self.accelerator.get_state_dict(model)
        if self.is_world_process_zero():
            tied = getattr(model, "all_tied_weights_keys", ())
            for prefix, attention in attention_modules(cast(nn.Module, model)).items():
                to_form_of_parameters(attention.n_head, weights, f"{prefix}.")
            sharded_class = type(model)
            model.__class__ = sharded_class.__bases__[1]  # The config and the model's code are saved under its name.
            try:
                self._save(output_dir, {name: weight for name, weight in weights.items() if name not in tied})
            finally:
                model.__class__ = sharded_class
