"""What importing this package changes in other libraries: `REPLACEMENTS`, and one public hook of PyTorch."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, wraps
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForQuestionAnswering, PreTrainedConfig

from ..hub.cards import push_card_if_missing
from ..modeling.checks import is_tracing
from ..modeling.fast.extensions import Extensions
from ..modeling.fast.triton_attention import triton_attention, triton_attention_if_faster
from ..modeling.pretrained import RecurrentPreTrainedModel
from ..modeling.transfo_xl import heads as heads_transfo_xl
from ..modeling.transfo_xl.config import TransfoXLConfig
from ..modeling.transfo_xl.model import TransfoXLModel
from ..modeling.xlnet import heads as heads_xlnet
from ..modeling.xlnet.config import XLNetConfig
from ..modeling.xlnet.lm_head import XLNetLMHeadModel
from ..modeling.xlnet.model import XLNetModel
from ..modeling.xlnet.qa_heads import XLNetForQuestionAnswering, XLNetForQuestionAnsweringSimple
from ..native.attention import native_attention
from ..native.decoder import NativeDecoder
from ..native.elementwise import activate_in_place, native_dropout
from ..native.linear import native_linear
from ..quantization.int8_format import METHOD, Int8Config, Int8Quantizer
from ..tokenization.tokenization_transfo_xl import TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from ..training.migrations import upgrade_optimizer_state
from . import adapters, pipelines, plain_trainer, projection_forms
from .answering_pipeline import QuestionAnsweringPipeline


class _SavedQuestionAnsweringHead:
    """Builds the question-answering head that a config was saved with, and the simple one for any other config."""

    config_class = XLNetConfig

    @staticmethod
    def _head(config: PreTrainedConfig) -> Any:
        saved_with_beams = XLNetForQuestionAnswering.__name__ in (config.architectures or ())
        return XLNetForQuestionAnswering if saved_with_beams else XLNetForQuestionAnsweringSimple

    @classmethod
    def from_pretrained(cls, *args: object, config: PreTrainedConfig, **kwargs: object) -> Any:
        loaded = cls._head(config).from_pretrained(*args, config=config, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if isinstance(model, XLNetForQuestionAnswering):
            model.register_forward_pre_hook(_warn_of_beams, with_kwargs=True)
        return loaded

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **kwargs: object) -> Any:
        return cls._head(config)._from_config(config, **kwargs)


def _warn_of_beams(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Code that was written for the beam-search head passes `p_mask`. Other users of the Auto class expect logits."""
    if "p_mask" not in kwargs and not is_tracing():
        warnings.warn(
            "This checkpoint has XLNet's beam-search head, which returns the best spans and no `start_logits`. Run "
            "run_qa_beam_search.py in place of run_qa.py, or train a new head with XLNetForQuestionAnsweringSimple.",
            stacklevel=2,
        )


TRANSFO_XL_MODELS = {
    "AutoModel": TransfoXLModel,
    "AutoModelForCausalLM": heads_transfo_xl.TransfoXLLMHeadModel,
    "AutoModelForPreTraining": heads_transfo_xl.TransfoXLLMHeadModel,
    "AutoModelForSequenceClassification": heads_transfo_xl.TransfoXLForSequenceClassification,
    "AutoModelForTokenClassification": heads_transfo_xl.TransfoXLForTokenClassification,
}
XLNET_MODELS = {
    "AutoModel": XLNetModel,
    "AutoModelForCausalLM": XLNetLMHeadModel,
    "AutoModelForMaskedLM": XLNetLMHeadModel,
    "AutoModelForPreTraining": XLNetLMHeadModel,
    "AutoModelForSequenceClassification": heads_xlnet.XLNetForSequenceClassification,
    "AutoModelForTokenClassification": heads_xlnet.XLNetForTokenClassification,
    "AutoModelForMultipleChoice": heads_xlnet.XLNetForMultipleChoice,
    "AutoModelForQuestionAnswering": _SavedQuestionAnsweringHead,
}


class Replacement(NamedTuple):
    owner: str
    """A dictionary, a class or a module, as `module:attribute`. It is imported only when the row is applied."""
    key: Any
    make: Callable[[Any], Any]
    """Makes ours from what is there, which is None for a new entry."""


def _entry(owner: str, key: object, value: object) -> Replacement:
    return Replacement(owner, key, lambda _: value)


def _wrapper(owner: str, name: str, ours: Callable[..., Any]) -> Replacement:
    """`ours` is called in place of a function or method, which it gets as its first argument."""

    def wrap(original: Any) -> Any:
        if isinstance(original, classmethod):
            return classmethod(wrap(original.__func__))
        return wraps(original)(lambda *args, **kwargs: ours(original, *args, **kwargs))

    return Replacement(owner, name, wrap)


def _pipeline(task: str, ours: type, **new: object) -> Replacement:
    """Another plugin's choice stands. `new` describes a task that transformers lacks."""

    def choose(entry: Any) -> Any:
        is_free = not entry or getattr(entry["impl"], "__module__", entry["impl"]).startswith("transformers.")
        return (entry or new) | {"impl": ours} if is_free else entry

    return Replacement("transformers.pipelines:PIPELINE_REGISTRY.supported_tasks", task, choose)


def _auto_entries(configs: list[Any], tokenizer: type, models: Mapping[str, type]) -> list[Replacement]:
    """The public `register` methods have no inverse, and in some releases they ignore a stock config."""
    auto = "transformers.models.auto"
    by_config = {f"transformers:{name}._model_mapping": model for name, model in models.items()}
    by_config[f"{auto}:TOKENIZER_MAPPING"] = tokenizer
    return [
        _entry(f"{auto}:CONFIG_MAPPING._extra_content", configs[0].model_type, configs[0]),
        _entry(f"{auto}.tokenization_auto:REGISTERED_TOKENIZER_CLASSES", tokenizer.__name__, tokenizer),
        *(_entry(f"{owner}._extra_content", config, ours) for owner, ours in by_config.items() for config in configs),
    ]


# With the stock config as a key too, `from_config` gives our model whichever class the config has.
XLNET_ENTRIES = _auto_entries([XLNetConfig, transformers.XLNetConfig], XLNetTokenizer, XLNET_MODELS)
REPLACEMENTS = {
    "transformers": [
        *_auto_entries([TransfoXLConfig], TransfoXLTokenizer, TRANSFO_XL_MODELS),
        *XLNET_ENTRIES,
        _entry("transformers.quantizers.auto:AUTO_QUANTIZATION_CONFIG_MAPPING", METHOD, Int8Config),
        _entry("transformers.quantizers.auto:AUTO_QUANTIZER_MAPPING", METHOD, Int8Quantizer),
        _pipeline("text-generation", pipelines.TextGenerationPipeline),
        _pipeline("fill-mask", pipelines.FillMaskPipeline),
        _pipeline("feature-extraction", pipelines.FeatureExtractionPipeline),
        _pipeline("token-classification", pipelines.TokenClassificationPipeline),
        _pipeline("question-answering", QuestionAnsweringPipeline, pt=(AutoModelForQuestionAnswering,), type="text"),
        _wrapper("transformers.modeling_utils", "get_model_conversion_mapping", projection_forms.add_converters),
        _wrapper("transformers.modeling_utils", "revert_weight_conversion", projection_forms.revert_all_but_ours),
        _wrapper("transformers.core_model_loading", "revert_weight_conversion", projection_forms.revert_all_but_ours),
    ],
    "Trainer": [
        _wrapper("transformers:Trainer", "__init__", plain_trainer.refuse_wrong_options),
        _wrapper("transformers:Trainer", "init_hf_repo", plain_trainer.refuse_public_repository),
        _wrapper("transformers:Trainer", "prediction_step", plain_trainer.return_plain_mems),
        _wrapper("transformers:Trainer", "get_eval_dataloader", plain_trainer.repeat_draws),
        _wrapper("transformers:Trainer", "get_test_dataloader", plain_trainer.repeat_draws),
        _wrapper("transformers:Trainer", "_set_signature_columns_if_needed", plain_trainer.keep_shift_labels),
        _wrapper("transformers:Trainer", "_load_from_checkpoint", plain_trainer.load_head_record),
        _wrapper("transformers:Trainer", "_get_num_items_in_batch", plain_trainer.count_targets),
    ],
    "peft": [
        *(_entry("peft:LoraModel.target_module_mapping", *targets) for targets in adapters.LORA_TARGETS.items()),
        _wrapper("peft.tuners.tuners_utils:BaseTuner", "inject_adapter", adapters.inject_adapter),
        _wrapper("peft.tuners.tuners_utils:BaseTuner", "merge_and_unload", adapters.unload_adapters),
        _wrapper("peft.tuners.tuners_utils:BaseTuner", "unload", adapters.unload_adapters),
        _wrapper("peft:PeftConfig", "save_pretrained", adapters.save_our_settings),
        _wrapper("peft:PeftConfig", "from_peft_type", adapters.read_our_settings),
        _wrapper("peft:PeftModel", "push_to_hub", adapters.push_privately),
    ],
}
"""Pipelines and wrappers change nothing for other models. Each group is applied whole or not at all."""
_wrapped: set[Replacement] = set()


def _apply(rows: Iterable[Replacement]) -> None:
    """Entries are set each time, since `xlnet` may have been given away. A function is wrapped only once."""
    changes = []
    for row in (row for row in rows if row not in _wrapped):
        owner = resolve_name(row.owner)
        current = owner.get(row.key) if isinstance(owner, dict) else inspect.getattr_static(owner, row.key)
        changes.append((row, owner, row.make(current)))
    for row, owner, ours in changes:
        if isinstance(owner, dict):
            owner[row.key] = ours
        else:
            setattr(owner, row.key, ours)
            _wrapped.add(row)


def register() -> None:
    """Add `transfo-xl` to the Auto classes and take over `xlnet`. Importing the package calls this."""
    _attach_hooks()
    _apply(REPLACEMENTS["transformers"])
    getattr(transformers.pipelines, "REMOVED_TASKS", {}).pop("question-answering", None)
    with suppress(ImportError):  # Trainer imports PEFT, which may be too old. The models still work then.
        _apply(REPLACEMENTS["Trainer"])
    try:
        _apply(REPLACEMENTS["peft"] if find_spec("peft") else ())
    except Exception as error:  # An optional package may fail to import in any way, and the models work without it.
        message = f"transformers-xl cannot work with the installed PEFT ({error!r}). Adapters need peft>=0.18."
        warnings.warn(message, stacklevel=2)


def restore_stock_xlnet() -> None:
    """Give `xlnet` back to transformers in the Auto classes. `register()` takes it over again."""
    for row in XLNET_ENTRIES:
        resolve_name(row.owner).pop(row.key, None)


@cache
def _attach_hooks() -> None:
    """PyTorch's own hook for optimizers, and those that `modeling` has for the rest of this package."""
    register_optimizer_step_pre_hook(torch.compiler.disable(upgrade_optimizer_state))
    RecurrentPreTrainedModel.before_push = push_card_if_missing
    Extensions.decoder = NativeDecoder
    Extensions.triton_attention = triton_attention
    Extensions.attention_kernels = [native_attention, triton_attention_if_faster]
    Extensions.linear, Extensions.dropout = native_linear, native_dropout
    Extensions.activate_in_place = activate_in_place
