"""Transformer-XL and XLNet for transformers 5. Importing this package enters both into the Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .inference.exporting import export, export_onnx
from .inference.infilling import fill_blanks
from .inference.scoring import score
from .integrations.registration import register, restore_stock_xlnet
from .modeling.memory import Memory
from .modeling.transfo_xl.config import TransfoXLConfig
from .modeling.transfo_xl.heads import (
    TransfoXLForSequenceClassification,
    TransfoXLForTokenClassification,
    TransfoXLLMHeadModel,
)
from .modeling.transfo_xl.model import TransfoXLLayer, TransfoXLModel
from .modeling.transfo_xl.pretrained import TransfoXLPreTrainedModel
from .modeling.xlnet.config import XLNetConfig
from .modeling.xlnet.heads import XLNetForMultipleChoice, XLNetForSequenceClassification, XLNetForTokenClassification
from .modeling.xlnet.lm_head import XLNetLMHeadModel
from .modeling.xlnet.model import XLNetModel
from .modeling.xlnet.pretrained import XLNetPreTrainedModel
from .modeling.xlnet.qa_heads import XLNetForQuestionAnswering, XLNetForQuestionAnsweringSimple
from .quantization.quantizing import quantize
from .tokenization.tokenization_transfo_xl import TransfoXLTokenizer
from .tokenization.tokenization_xlnet import XLNetTokenizer, XLNetTokenizerFast

# These bring in evaluate and the jobs, which take time to import, so they load on first use.
_ON_FIRST_USE = {
    "conversion.converter": ["convert"],
    "language.corpus": ["Corpus"],
    "tasks.comparison": ["compare"],
    "tasks.finetuning": ["finetune"],
    "hub.pushing": ["push"],
    "language.evaluation": ["evaluate_file"],
    "language.jobs": ["pretrain", "train"],
    "language.memory_trainer": ["MemoryTrainer"],
    "tasks.kinds.answering": ["SquadMetric"],
    "tasks.kinds.metrics": ["GlueMetric"],
    "tasks.kinds.tagging": ["EntityMetric"],
    "language.permutation": ["PermutationCollator"],
    "tasks.jobs": ["evaluate_task", "predict"],
    "tasks.squad": ["SquadFormat"],
    "language.pretraining_examples": ["PermutationObjective"],
    "serving.job": ["export_model"],
    "language.streams": ["MemoryCarrier", "NextTokenObjective", "Streams"],
}
if TYPE_CHECKING:
    from .conversion.converter import convert
    from .hub.pushing import push
    from .language.corpus import Corpus
    from .language.evaluation import evaluate_file
    from .language.jobs import pretrain, train
    from .language.memory_trainer import MemoryTrainer
    from .language.permutation import PermutationCollator
    from .language.pretraining_examples import PermutationObjective
    from .language.streams import MemoryCarrier, NextTokenObjective, Streams
    from .serving.job import export_model
    from .tasks.comparison import compare
    from .tasks.finetuning import finetune
    from .tasks.jobs import evaluate_task, predict
    from .tasks.kinds.answering import SquadMetric
    from .tasks.kinds.metrics import GlueMetric
    from .tasks.kinds.tagging import EntityMetric
    from .tasks.squad import SquadFormat

__all__ = [
    "Corpus",
    "EntityMetric",
    "GlueMetric",
    "Memory",
    "MemoryCarrier",
    "MemoryTrainer",
    "NextTokenObjective",
    "PermutationCollator",
    "PermutationObjective",
    "SquadFormat",
    "SquadMetric",
    "Streams",
    "TransfoXLConfig",
    "TransfoXLForSequenceClassification",
    "TransfoXLForTokenClassification",
    "TransfoXLLMHeadModel",
    "TransfoXLLayer",
    "TransfoXLModel",
    "TransfoXLPreTrainedModel",
    "TransfoXLTokenizer",
    "XLNetConfig",
    "XLNetForMultipleChoice",
    "XLNetForQuestionAnswering",
    "XLNetForQuestionAnsweringSimple",
    "XLNetForSequenceClassification",
    "XLNetForTokenClassification",
    "XLNetLMHeadModel",
    "XLNetModel",
    "XLNetPreTrainedModel",
    "XLNetTokenizer",
    "XLNetTokenizerFast",
    "compare",
    "convert",
    "evaluate_file",
    "evaluate_task",
    "export",
    "export_model",
    "export_onnx",
    "fill_blanks",
    "finetune",
    "predict",
    "pretrain",
    "push",
    "quantize",
    "register",
    "restore_stock_xlnet",
    "score",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _ON_FIRST_USE.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


register()
