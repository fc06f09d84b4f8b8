"""What the classes of both models share towards transformers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from transformers import PreTrainedModel

ATTENTION_IMPLEMENTATIONS = ["eager", "sdpa", "triton"]


class RecurrentPreTrainedModel(PreTrainedModel):
    """What all classes of both models tell transformers."""

    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    # Losses are means unless a head says otherwise, so Trainer must scale them for gradient accumulation.
    accepts_loss_kwargs = False
    before_push: ClassVar[Callable[[PreTrainedModel, str, dict[str, Any]], None] | None] = None
    """Set by the package, since model cards are no part of the remote code."""

    if TYPE_CHECKING:  # transformers leaves these without annotations.

        def post_init(self) -> None: ...
        def _init_weights(self, module: Any) -> None: ...

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return True  # transformers would search the source for its own attention interface.

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> str:
        if requested_attention is not None and requested_attention not in ATTENTION_IMPLEMENTATIONS:
            raise ValueError(
                f'Specified `attn_implementation="{requested_attention}"` is not supported. '
                f"Use one of {ATTENTION_IMPLEMENTATIONS}."
            )
        return requested_attention or "sdpa"

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Push as usual. A repository without a model card gets one that says how to load the model."""
        if RecurrentPreTrainedModel.before_push:
            RecurrentPreTrainedModel.before_push(self, repo_id, options)
        return super().push_to_hub(repo_id, **options)


class ConfigField:
    """A model attribute that reads and writes the config's field of the same name, so that the two cannot differ."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: PreTrainedModel | None, owner: type) -> object:
        return self if model is None else getattr(model.config, self.name)

    def __set__(self, model: PreTrainedModel, value: object) -> None:
        setattr(model.config, self.name, value)
