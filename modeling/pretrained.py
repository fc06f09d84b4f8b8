"""What the classes of both models share towards transformers."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init

from .config import RecurrentConfig
from .privacy import PrivatePushes
from .remote_code import IS_REMOTE_CODE

ATTENTION_IMPLEMENTATIONS = ["eager", "sdpa", "triton"]
CREATED_EMPTY = re.compile(
    r"(rel_attn\.[qkvor]|r_[wrs]_bias|seg_embed|mask_emb|summary_bias|cluster_weight|cluster_bias|(emb|out)_projs\.\d+)$"
)
"""The models' own parameters outside PyTorch's layers."""
_STANDARD_LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
"""These get the model's own initialisation, not PyTorch's."""


class RecurrentPreTrainedModel(PrivatePushes, PreTrainedModel):
    """What all classes of both models tell transformers.

    A user's own module starts as its `reset_parameters` leaves it and its children. Without that method, its own
    parameters keep their values from the constructor. Loading skips the constructor's arithmetic, so there a parameter
    that neither the checkpoint nor `reset_parameters` sets is drawn at random.
    """

    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    # Losses are means unless a head says otherwise, so Trainer must scale them for gradient accumulation.
    accepts_loss_kwargs = False
    before_push: ClassVar[Callable[[PreTrainedModel, str, dict[str, Any]], None] | None] = None
    """Set by the package, since model cards are no part of the remote code."""

    def post_init(self) -> None:
        """Initialise and tie the weights. A subclass calls this at the end of its constructor."""
        if self.base_model is not self and hasattr(self, "update_memory"):
            raise TypeError("Nothing would call a head's update_memory. Override it in a subclass of the base model.")
        for prefix, module in self.named_modules():
            if not hasattr(module, "reset_parameters"):
                for name, parameter in module.named_parameters(prefix, recurse=False):
                    if not (parameter.is_meta or CREATED_EMPTY.search(name)):
                        vars(parameter)["_is_hf_initialized"] = True
        super().post_init()

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> Any:
        if requested_attention is None:  # A stock config that said "sdpa" would refuse `output_attentions`.
            return "sdpa" if isinstance(self.config, RecurrentConfig) else None
        if requested_attention not in ATTENTION_IMPLEMENTATIONS:
            raise ValueError(
                f'Specified `attn_implementation="{requested_attention}"` is not supported. '
                f"Use one of {ATTENTION_IMPLEMENTATIONS}."
            )
        if requested_attention == "triton" and IS_REMOTE_CODE:
            raise ValueError("The Triton kernels are not saved with a model. Install and import transformers_xl first.")
        return requested_attention

    def push_to_hub(self, repo_id: str, **options: object) -> Any:
        """Push as usual. A repository without a model card gets one that says how to load the model."""
        if RecurrentPreTrainedModel.before_push:
            RecurrentPreTrainedModel.before_push(self, repo_id, options)
        return super().push_to_hub(repo_id, **options)

    def _draw(self, weight: Tensor) -> None:
        init.normal_(weight, std=self.config.initializer_range)

    # Overrides of transformers' private methods. Those for `generate` are in heads/generation.py.

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        """transformers would search the source for its own attention interface."""
        return True

    def _initialize_weights(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """The one call that reaches each module after loading. A pickle's transposed views could not be saved."""
        for parameter in module.parameters(recurse=False):
            if type(parameter) is nn.Parameter and not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        is_new = not getattr(module, "_is_hf_initialized", False)
        super()._initialize_weights(module, *args, **kwargs)
        if is_new and hasattr(module, "reset_parameters") and not isinstance(module, _STANDARD_LAYERS):
            _reset_missing_parameters(module)

    def _init_weights(self, module: nn.Module) -> None:
        """transformers knows only some of PyTorch's layers, and leaves the others' missing weights unset."""
        if not hasattr(module, "reset_parameters"):
            for name, parameter in module.named_parameters(recurse=False):
                if "_is_hf_initialized" not in vars(parameter):
                    (init.zeros_ if name in ("bias", "cluster_bias") else self._draw)(parameter)
        super()._init_weights(module)


class RecurrentBaseModel(RecurrentPreTrainedModel):
    """What the two base models share."""

    def update_memory(self, layer: int, memory: Tensor, states: Tensor, mem_len: int | None) -> Tensor:
        """What a layer remembers after a segment: [B, any length, C]. Override it for a memory of your own.

        It gets no padding, and a row that was reset starts as in a first call. The papers' rule below has a faster
        form in `Recurrence`, which runs unless this method is overridden.

        Args:
            layer: The layer's index.
            memory: [B, M, C] what this method returned for the segment before, or else the initial memory.
            states: [B, T, C] the layer's inputs in this segment.
            mem_len: The length that this call asks for. None means all.
        """
        return torch.cat([memory, states], dim=1)[:, -(mem_len or 0) :]


def _reset_missing_parameters(module: Any) -> None:
    """Call a module's `reset_parameters`, which may also set its children, but keep what a checkpoint gave."""
    loaded = [parameter for parameter in module.parameters() if "_is_hf_initialized" in vars(parameter)]
    if len(loaded) < len(list(module.parameters())):
        values = [parameter.detach().clone() for parameter in loaded]
        module.reset_parameters()
        for parameter, value in zip(loaded, values, strict=True):
            parameter.data.copy_(value)


class ConfigField:
    """A model attribute that reads and writes the config's field of the same name, so that the two cannot differ."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: PreTrainedModel | None, owner: type) -> object:
        return self if model is None else getattr(model.config, self.name)

    def __set__(self, model: PreTrainedModel, value: object) -> None:
        setattr(model.config, self.name, value)


def config_fields(count: int) -> list[Any]:
    return [ConfigField() for _ in range(count)]
