"""What transformers' own Trainer gets wrong for these models. It has no hook for a model, so we wrap its methods.

A Trainer for any other model is not affected.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from torch.nn import functional as F

from ..language.permutation import PermutationCollator
from ..modeling.checks import IGNORE_INDEX
from ..modeling.memory import Memory
from ..modeling.privacy import open_repository
from ..modeling.transfo_xl.heads import TransfoXLLMHeadModel, next_tokens
from ..modeling.xlnet.config import XLNetConfig
from ..modeling.xlnet.pooling import skips_padding
from .adapters import our_model_in


@cache
def check_every_trainer() -> None:
    try:
        from transformers import Trainer
    except ImportError:  # Trainer imports PEFT, which may be too old. The models still work then.
        return
    _after(Trainer, "__init__", _refuse_wrong_options)
    _after(Trainer, "init_hf_repo", _refuse_public_repository)
    _after(Trainer, "_set_signature_columns_if_needed", _keep_shift_labels)
    _after(Trainer, "_load_from_checkpoint", _pool_as_the_checkpoint_did)
    Trainer.prediction_step = _with_plain_mems(Trainer.prediction_step)  # type: ignore[method-assign]
    Trainer._get_num_items_in_batch = _counting_targets(Trainer._get_num_items_in_batch)  # type: ignore[method-assign]
    for name in ("get_eval_dataloader", "get_test_dataloader"):
        setattr(Trainer, name, _with_repeated_draws(getattr(Trainer, name)))


def _after(trainer_class: type, name: str, check: Callable[[Any, Any, dict[str, Any]], None]) -> None:
    """Call `check(trainer, model, arguments by name)` after a method of Trainer, if the model is ours."""
    method = getattr(trainer_class, name)

    @wraps(method)
    def method_then_check(trainer: Any, *args: object, **kwargs: object) -> None:
        method(trainer, *args, **kwargs)
        if (model := our_model_in(trainer.model)) is not None:
            check(trainer, model, inspect.signature(method).bind(trainer, *args, **kwargs).arguments)

    setattr(trainer_class, name, method_then_check)


def _refuse_wrong_options(trainer: Any, model: Any, _: dict[str, Any]) -> None:
    if trainer.args.use_liger_kernel:
        raise ValueError("use_liger_kernel is not supported: Liger has no kernels for Transformer-XL or XLNet.")
    if trainer.args.label_smoothing_factor and model.can_generate():
        raise ValueError(
            f"label_smoothing_factor is not supported for {type(model).__name__}: Trainer's label smoothing would "
            "compare each prediction with the wrong token. Set it to 0, or write the loss as a compute_loss_func."
        )
    if trainer.args.label_smoothing_factor and not _predicts_one_class(model):
        raise ValueError("label_smoothing_factor needs labels that are single classes. Set it to 0.")


def _predicts_one_class(model: Any) -> bool:
    if hasattr(model, "qa_outputs") or hasattr(model, "start_logits"):
        return False
    is_regression = getattr(model, "num_labels", None) == 1 or model.config.problem_type == "regression"
    return not is_regression and model.config.problem_type != "multi_label_classification"


def _refuse_public_repository(trainer: Any, model: Any, options: dict[str, Any]) -> None:
    """The Hub applies `private` only to a repository that it creates."""
    private = trainer.args.hub_private_repo if options.get("private") is None else options["private"]
    if private and trainer.is_world_process_zero():
        open_repository(trainer.hub_model_id, True, options.get("token") or trainer.args.hub_token)


def _keep_shift_labels(trainer: Any, model: Any, _: dict[str, Any]) -> None:
    """Trainer drops each column that the signature of `forward` does not name."""
    if isinstance(model, TransfoXLLMHeadModel) and "shift_labels" not in trainer._signature_columns:
        trainer._signature_columns.append("shift_labels")


def _pool_as_the_checkpoint_did(trainer: Any, model: Any, options: dict[str, Any]) -> None:
    """Trainer loads only the weights. Those of a run under plain transformers may have learned to pool padding."""
    path = Path(options["resume_from_checkpoint"], "config.json")
    if hasattr(model, "sequence_summary") and path.exists():
        model.config.summary_skips_padding = skips_padding(XLNetConfig.from_pretrained(path))


def _with_plain_mems(prediction_step: Any) -> Any:
    """Trainer gathers only tensors and tuples. It leaves `mems` out only if the outermost model has our config."""

    @wraps(prediction_step)
    def step(*args: object, **kwargs: object) -> Any:
        loss, outputs, labels = prediction_step(*args, **kwargs)
        if type(outputs) is tuple:
            outputs = tuple(tuple(output) if isinstance(output, Memory) else output for output in outputs)
        return loss, outputs, labels

    return step


def _with_repeated_draws(get_dataloader: Any) -> Any:
    """Trainer has one collator for all data. Scores on other targets each time could not be compared."""

    @wraps(get_dataloader)
    def get(trainer: Any, *args: object, **kwargs: object) -> Any:
        collator = trainer.data_collator
        if not isinstance(collator, PermutationCollator):
            return get_dataloader(trainer, *args, **kwargs)
        trainer.data_collator = collator.for_evaluation()
        try:
            return get_dataloader(trainer, *args, **kwargs)
        finally:
            trainer.data_collator = collator

    return get


def _counting_targets(count: Any) -> Any:
    """Trainer divides the loss by the number of labels, but no position predicts one after padding or at a reset."""

    def only_targets(batch: Any) -> Any:
        if batch.get("labels") is None or batch.get("shift_labels") is not None:
            return batch
        targets = next_tokens(batch["labels"], False, batch.get("attention_mask"), batch.get("resets"))
        return {"labels": F.pad(targets, (1, 0), value=IGNORE_INDEX)}

    @wraps(count)
    def count_targets(trainer: Any, batches: list[Any], *args: object, **kwargs: object) -> Any:
        if isinstance(our_model_in(trainer.model), TransfoXLLMHeadModel):
            batches = list(map(only_targets, batches))
        return count(trainer, batches, *args, **kwargs)

    return count_targets
