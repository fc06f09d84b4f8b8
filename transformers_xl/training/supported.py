"""The options of Trainer that our trainers cannot honour. Each is refused, so that none is silently ignored."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from ..options.declaring import flag

if TYPE_CHECKING:  # It imports PEFT, and importing this package must work with a PEFT that is too old.
    from transformers import TrainingArguments

Rules = Mapping[str, tuple[tuple[object, ...], str]]
"""For each option: the values that are accepted, and why the others are not."""

_WHOLE_OUTPUTS = "metrics are computed once, from the outputs and labels alone"
_OWN_PRECISION = "evaluation runs in the precision of training, which --bf16 and --fp16 set"
EVERY_TRAINER: Rules = {
    "batch_eval_metrics": ((False,), _WHOLE_OUTPUTS),
    "include_for_metrics": (([],), _WHOLE_OUTPUTS),
    "eval_do_concat_batches": ((True,), _WHOLE_OUTPUTS),
    "bf16_full_eval": ((False,), _OWN_PRECISION),
    "fp16_full_eval": ((False,), _OWN_PRECISION),
    "label_names": ((None, ["labels"]), "the batches and their labels are built here"),
    "length_column_name": (("length",), "the batches are built here"),
    "enable_jit_checkpoint": ((False,), "SIGTERM always saves a checkpoint, also without this option"),
    "parallelism_config": ((None,), "only data parallelism and FSDP are implemented"),
    "hub_strategy": (
        ("end", "every_save"),
        "a whole checkpoint holds local paths and hidden states of the training data. Use end or every_save",
    ),
}
_FIXED_ORDER = "each stream must be read in order, since its memory is carried from batch to batch"
WITH_MEMORY: Rules = {
    "label_smoothing_factor": ((0,), "the loss is the model's own cross-entropy"),
    "auto_find_batch_size": ((False,), "the batch size decides how the corpus is cut into streams"),
    "train_sampling_strategy": (("random", "sequential"), _FIXED_ORDER),  # "random" is only Trainer's default.
    "dataloader_in_order": ((True,), _FIXED_ORDER),
    "dataloader_persistent_workers": ((False,), "such workers would repeat the first epoch's random draws"),
}
ON_TASKS: Rules = {"prediction_loss_only": ((False,), "evaluation always computes the task's metrics")}

LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_token", "mse", "mae", "error")


def check_arguments(arguments: "TrainingArguments", rules: Rules) -> None:
    for name, (accepted, reason) in rules.items():
        value = getattr(arguments, name, accepted[0])  # An older transformers may lack the option.
        if value not in accepted:
            raise ValueError(f"{flag(name)} {getattr(value, 'value', value)} is not supported: {reason}.")


def is_better_when_greater(metric: str) -> bool:
    """The direction of one of our own metrics. Its name may have a prefix, as in `eval_wiki_perplexity`."""
    return not metric.endswith(LOWER_IS_BETTER)


def set_metric_direction(arguments: "TrainingArguments") -> None:
    """Trainer takes every metric but the loss for one to raise, and its plateau schedules every metric for a loss."""
    if arguments.metric_for_best_model is None:
        return
    if arguments.greater_is_better is not False:  # Else it is a loss, or a user said so of their own metric.
        arguments.greater_is_better = is_better_when_greater(arguments.metric_for_best_model)
    if arguments.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        given: Any = arguments.lr_scheduler_kwargs or {}
        arguments.lr_scheduler_kwargs = {"mode": "max" if arguments.greater_is_better else "min", **given}


def check_metric(arguments: "TrainingArguments", reported: Collection[str]) -> None:
    """Trainer would notice an unknown name only after the first evaluation."""
    metric = arguments.metric_for_best_model
    if metric and metric.removeprefix("eval_") not in reported:
        names = ", ".join(reported)
        raise ValueError(f"This validation data has no metric {metric!r}. Give --metric-for-best-model one of {names}.")
