"""Transformer-XL and XLNet for transformers 5. Importing this package enters both into the Auto classes."""

from .modeling.configuration_transfo_xl import TransfoXLConfig
from .modeling.configuration_xlnet import XLNetConfig
from .modeling.heads_transfo_xl import TransfoXLForSequenceClassification, TransfoXLLMHeadModel
from .modeling.heads_xlnet import (
    XLNetForMultipleChoice,
    XLNetForSequenceClassification,
    XLNetForTokenClassification,
    XLNetLMHeadModel,
)
from .modeling.heads_xlnet_qa import XLNetForQuestionAnswering, XLNetForQuestionAnsweringSimple
from .modeling.memory import Memory
from .modeling.modeling_transfo_xl import TransfoXLModel, TransfoXLPreTrainedModel
from .modeling.modeling_xlnet import XLNetModel, XLNetPreTrainedModel
from .registration import register, restore_stock_xlnet
from .tokenization.tokenization_transfo_xl import TransfoXLTokenizer
from .tokenization.tokenization_xlnet import XLNetTokenizer

register()
