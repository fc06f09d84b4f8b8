"""Entering both models into transformers' Auto classes."""

from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.models.auto import configuration_auto, tokenization_auto

from ..hub.cards import push_card_if_missing
from ..modeling.pretrained import RecurrentPreTrainedModel
from ..modeling.transfo_xl import heads as heads_transfo_xl
from ..modeling.transfo_xl.config import TransfoXLConfig
from ..modeling.transfo_xl.model import TransfoXLModel
from ..modeling.xlnet import heads as heads_xlnet
from ..modeling.xlnet.config import XLNetConfig
from ..modeling.xlnet.lm_head import XLNetLMHeadModel
from ..modeling.xlnet.model import XLNetModel
from ..modeling.xlnet.qa_heads import XLNetForQuestionAnswering, XLNetForQuestionAnsweringSimple
from ..tokenization.tokenization_transfo_xl import TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .adapters import register_with_peft
from .pipelines import register_pipelines


class _SavedQuestionAnsweringHead:
    """Builds the question-answering head that a config was saved with, and the simple one for any other config."""

    config_class = XLNetConfig

    @staticmethod
    def _head(config: PreTrainedConfig) -> Any:
        saved_with_beams = XLNetForQuestionAnswering.__name__ in (config.architectures or ())
        return XLNetForQuestionAnswering if saved_with_beams else XLNetForQuestionAnsweringSimple

    @classmethod
    def from_pretrained(cls, *args: Any, config: PreTrainedConfig, **kwargs: Any) -> Any:
        return cls._head(config).from_pretrained(*args, config=config, **kwargs)

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **kwargs: Any) -> Any:
        return cls._head(config)._from_config(config, **kwargs)


TRANSFO_XL_MODELS: dict[Any, type] = {
    transformers.AutoModel: TransfoXLModel,
    transformers.AutoModelForCausalLM: heads_transfo_xl.TransfoXLLMHeadModel,
    transformers.AutoModelForPreTraining: heads_transfo_xl.TransfoXLLMHeadModel,
    transformers.AutoModelForSequenceClassification: heads_transfo_xl.TransfoXLForSequenceClassification,
}
XLNET_MODELS: dict[Any, type] = {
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
                # `auto_class.register` does the same, but in some releases it ignores the stock config.
                auto_class._model_mapping._extra_content[config] = model
    RecurrentPreTrainedModel.before_push = push_card_if_missing
    register_pipelines()
    register_with_peft()


def restore_stock_xlnet() -> None:
    """Give `xlnet` back to transformers in the Auto classes. `register()` takes it over again."""
    configuration_auto.CONFIG_MAPPING._extra_content.pop(XLNetConfig.model_type, None)
    tokenization_auto.REGISTERED_TOKENIZER_CLASSES.pop(XLNetTokenizer.__name__, None)
    for mapping in (tokenization_auto.TOKENIZER_MAPPING, *(auto._model_mapping for auto in XLNET_MODELS)):
        for config in XLNET_CONFIGS:
            mapping._extra_content.pop(config, None)
