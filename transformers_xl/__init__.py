"""Transformer-XL and XLNet for transformers 5. Importing this package enters both into the Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .modeling.configuration_transfo_xl import TransfoXLConfig
from .modeling.configuration_xlnet import XLNetConfig
from .modeling.exporting import export, export_onnx
from .modeling.heads_transfo_xl import TransfoXLForSequenceClassification, TransfoXLLMHeadModel
from .modeling.heads_xlnet import XLNetForMultipleChoice, XLNetForSequenceClassification, XLNetForTokenClassification
from .modeling.heads_xlnet_lm import XLNetLMHeadModel
from .modeling.heads_xlnet_qa import XLNetForQuestionAnswering, XLNetForQuestionAnsweringSimple
from .modeling.infilling import fill_blanks
from .modeling.memory import Memory
from .modeling.modeling_transfo_xl import TransfoXLModel, TransfoXLPreTrainedModel
from .modeling.modeling_xlnet import XLNetModel, XLNetPreTrainedModel
from .modeling.scoring import score
from .registration import register, restore_stock_xlnet
from .tokenization.tokenization_transfo_xl import TransfoXLTokenizer
from .tokenization.tokenization_xlnet import XLNetTokenizer

# These bring in datasets, evaluate and Trainer, which take seconds to import, so they load on first use.
_ON_FIRST_USE = {
    "conversion.converter": ["convert"],
    "training.corpus": ["Corpus"],
    "training.finetuning": ["evaluate_task", "finetune"],
    "training.hub": ["push"],
    "training.language_modeling": ["evaluate_file", "pretrain", "train"],
    "training.memory_trainer": ["MemoryTrainer"],
    "training.metrics": ["EntityMetric", "GlueMetric", "SquadMetric"],
    "training.permutation": ["PermutationCollator"],
    "training.prediction": ["predict"],
    "training.pretraining_examples": ["PermutationObjective"],
    "training.streams": ["MemoryCarrier", "NextTokenObjective", "Streams"],
}
if TYPE_CHECKING:
    from .conversion.converter import convert
    from .training.corpus import Corpus
    from .training.finetuning import evaluate_task, finetune
    from .training.hub import push
    from .training.language_modeling import evaluate_file, pretrain, train
    from .training.memory_trainer import MemoryTrainer
    from .training.metrics import EntityMetric, GlueMetric, SquadMetric
    from .training.permutation import PermutationCollator
    from .training.prediction import predict
    from .training.pretraining_examples import PermutationObjective
    from .training.streams import MemoryCarrier, NextTokenObjective, Streams

__all__ = [
    "Corpus", "EntityMetric", "GlueMetric", "Memory", "MemoryCarrier", "MemoryTrainer", "NextTokenObjective",
    "PermutationCollator", "PermutationObjective", "SquadMetric", "Streams",
    "TransfoXLConfig", "TransfoXLForSequenceClassification", "TransfoXLLMHeadModel", "TransfoXLModel",
    "TransfoXLPreTrainedModel", "TransfoXLTokenizer",
    "XLNetConfig", "XLNetForMultipleChoice", "XLNetForQuestionAnswering", "XLNetForQuestionAnsweringSimple",
    "XLNetForSequenceClassification", "XLNetForTokenClassification", "XLNetLMHeadModel", "XLNetModel",
    "XLNetPreTrainedModel", "XLNetTokenizer",
    "convert", "evaluate_file", "evaluate_task", "export", "export_onnx", "fill_blanks", "finetune", "predict",
    "pretrain", "push", "register", "restore_stock_xlnet", "score", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _ON_FIRST_USE.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


register()
