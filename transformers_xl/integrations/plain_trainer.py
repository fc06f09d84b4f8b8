"""What transformers' own Trainer gets wrong for these models. It has no hook for a model, so we wrap its methods.

A Trainer for any other model is not affected.
"""

import inspect
from pathlib import Path
from typing import Any

from torch.nn import functional as F

from ..language.permutation import PermutationCollator
from ..modeling.checks import IGNORE_INDEX
from ..modeling.memory import Memory
from ..modeling.privacy import open_repository
from ..modeling.transfo_xl.heads import TransfoXLLMHeadModel, next_tokens
from ..modeling.xlnet.config import XLNetConfig
from ..modeling.xlnet.head_record import XLNetTaskHead, record_of_saved_head, take_record
from .adapters import our_model_in


def refuse_wrong_options(init: Any, trainer: Any, *args: object, **kwargs: object) -> None:
    init(trainer, *args, **kwargs)
    if (model := our_model_in(trainer.model)) is None:
        return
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


def refuse_public_repository(create: Any, trainer: Any, *args: object, **kwargs: object) -> None:
    """The Hub applies `private` only to a repository that it creates."""
    create(trainer, *args, **kwargs)
    options = inspect.signature(create).bind(trainer, *args, **kwargs).arguments
    private = trainer.args.hub_private_repo if options.get("private") is None else options["private"]
    if private and our_model_in(trainer.model) is not None and trainer.is_world_process_zero():
        open_repository(trainer.hub_model_id, True, options.get("token") or trainer.args.hub_token)


def keep_shift_labels(set_columns: Any, trainer: Any) -> None:
    """Trainer drops each column that the signature of `forward` does not name."""
    set_columns(trainer)
    is_language_model = isinstance(our_model_in(trainer.model), TransfoXLLMHeadModel)
    if is_language_model and "shift_labels" not in trainer._signature_columns:
        trainer._signature_columns.append("shift_labels")


def load_head_record(load: Any, trainer: Any, resume_from_checkpoint: str, *args: object, **kwargs: object) -> Any:
    """Trainer loads only the weights, and the record of how their head was trained is in the checkpoint's config."""
    path = Path(resume_from_checkpoint, "config.json")
    if isinstance(trainer.model, XLNetTaskHead) and path.exists():
        take_record(trainer.model, record_of_saved_head(XLNetConfig.from_pretrained(path)), replace=True)
    return load(trainer, resume_from_checkpoint, *args, **kwargs)


def return_plain_mems(prediction_step: Any, *args: object, **kwargs: object) -> Any:
    """Trainer gathers only tensors and tuples. It leaves `mems` out only if the outermost model has our config."""
    loss, outputs, labels = prediction_step(*args, **kwargs)
    if type(outputs) is tuple:
        outputs = tuple(tuple(output) if isinstance(output, Memory) else output for output in outputs)
    return loss, outputs, labels


def repeat_draws(get_dataloader: Any, trainer: Any, *args: object, **kwargs: object) -> Any:
    """Trainer has one collator for all data. Scores on other targets each time could not be compared."""
    collator = trainer.data_collator
    trainer.data_collator = collator.for_evaluation() if isinstance(collator, PermutationCollator) else collator
    try:
        return get_dataloader(trainer, *args, **kwargs)
    finally:
        trainer.data_collator = collator


def count_targets(count: Any, trainer: Any, batches: list[Any], *args: object, **kwargs: object) -> Any:
    """Trainer divides the loss by the number of labels, but no position predicts one after padding or at a reset."""
    if isinstance(our_model_in(trainer.model), TransfoXLLMHeadModel):
        batches = list(map(_only_targets, batches))
    return count(trainer, batches, *args, **kwargs)


def _only_targets(batch: Any) -> Any:
    if batch.get("labels") is None or batch.get("shift_labels") is not None:
        return batch
    targets = next_tokens(batch["labels"], False, batch.get("attention_mask"), batch.get("resets"))
    return {"labels": F.pad(targets, (1, 0), value=IGNORE_INDEX)}
