"""Entering both models into transformers' Auto classes."""

import warnings
from typing import Any

import transformers
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from ..hub.cards import push_card_if_missing
from ..modeling.checks import is_tracing
from ..modeling.fast.extensions import Extensions
from ..modeling.fast.triton_attention import triton_attention_if_faster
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
from ..native.decoder import NativeDecoder, kv_cache_dtype
from ..native.elementwise import activate_in_place, native_dropout
from ..native.linear import few_rows_linear
from ..tokenization.tokenization_transfo_xl import TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .adapters import register_with_peft
from .int8_format import register_int8
from .internals import convert_projections_on_loading, forget_config_and_tokenizer, set_auto_class
from .linear_format import accept_earlier_optimizer_states
from .pipelines import register_pipelines
from .plain_trainer import check_every_trainer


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


TRANSFO_XL_MODELS: dict[type, type] = {
    transformers.AutoModel: TransfoXLModel,
    transformers.AutoModelForCausalLM: heads_transfo_xl.TransfoXLLMHeadModel,
    transformers.AutoModelForPreTraining: heads_transfo_xl.TransfoXLLMHeadModel,
    transformers.AutoModelForSequenceClassification: heads_transfo_xl.TransfoXLForSequenceClassification,
    transformers.AutoModelForTokenClassification: heads_transfo_xl.TransfoXLForTokenClassification,
}
XLNET_MODELS: dict[type, type] = {
    transformers.AutoModel: XLNetModel,
    transformers.AutoModelForCausalLM: XLNetLMHeadModel,
    transformers.AutoModelForMaskedLM: XLNetLMHeadModel,
    transformers.AutoModelForPreTraining: XLNetLMHeadModel,
    transformers.AutoModelForSequenceClassification: heads_xlnet.XLNetForSequenceClassification,
    transformers.AutoModelForTokenClassification: heads_xlnet.XLNetForTokenClassification,
    transformers.AutoModelForMultipleChoice: heads_xlnet.XLNetForMultipleChoice,
    transformers.AutoModelForQuestionAnswering: _SavedQuestionAnsweringHead,
}
# With the stock config as a key too, `from_config` gives our model whichever class the config has.
XLNET_CONFIGS = (XLNetConfig, transformers.XLNetConfig)


def register() -> None:
    """Add `transfo-xl` to the Auto classes and take over `xlnet`. Importing the package calls this."""
    AutoConfig.register(TransfoXLConfig.model_type, TransfoXLConfig, exist_ok=True)
    AutoConfig.register(XLNetConfig.model_type, XLNetConfig, exist_ok=True)
    for configs, models, tokenizer in (
        ((TransfoXLConfig,), TRANSFO_XL_MODELS, TransfoXLTokenizer),
        (XLNET_CONFIGS, XLNET_MODELS, XLNetTokenizer),
    ):
        for config in configs:
            AutoTokenizer.register(config, tokenizer_class=tokenizer, exist_ok=True)
            for auto_class, model in models.items():
                set_auto_class(auto_class, config, model)
    convert_projections_on_loading()
    RecurrentPreTrainedModel.before_push = push_card_if_missing
    _attach_extensions()
    accept_earlier_optimizer_states()
    register_int8()
    register_pipelines()
    register_with_peft()
    check_every_trainer()


def _attach_extensions() -> None:
    Extensions.decoder, Extensions.kv_cache_dtype = NativeDecoder, kv_cache_dtype
    Extensions.attention_kernels = [native_attention, triton_attention_if_faster]
    Extensions.few_rows_linear, Extensions.dropout = few_rows_linear, native_dropout
    Extensions.activate_in_place = activate_in_place


def restore_stock_xlnet() -> None:
    """Give `xlnet` back to transformers in the Auto classes. `register()` takes it over again."""
    for config in XLNET_CONFIGS:
        forget_config_and_tokenizer(config, XLNetTokenizer)
        for auto_class in XLNET_MODELS:
            set_auto_class(auto_class, config, None)
