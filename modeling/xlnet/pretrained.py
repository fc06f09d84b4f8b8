"""What transformers needs from every XLNet class."""

from torch import nn
from transformers import PreTrainedModel
from transformers.models.xlnet import modeling_xlnet as stock

from ..pretrained import RecurrentPreTrainedModel
from .config import XLNetConfig


class XLNetPreTrainedModel(RecurrentPreTrainedModel, stock.XLNetPreTrainedModel):
    """The base of all XLNet classes. Each is also a subclass of transformers' class of the same name.

    Args:
        config: An `XLNetConfig`, ours or transformers'.
    """

    config: XLNetConfig
    _no_split_modules = ["XLNetLayer", "AttentionPooling"]

    def __init__(self, config: XLNetConfig, *args: object, **kwargs: object) -> None:
        PreTrainedModel.__init__(self, config, *args, **kwargs)  # The next in line would build transformers' layers.

    def _init_weights(self, module: nn.Module) -> None:
        """transformers' version takes every projection for a parameter."""
        if isinstance(module, (stock.XLNetRelativeAttention, stock.XLNetModel)):
            for parameter in module.parameters(recurse=False):
                self._draw(parameter)
        else:
            super()._init_weights(module)
