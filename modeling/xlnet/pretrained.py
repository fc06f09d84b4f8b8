"""What transformers needs from every XLNet class."""

from ..pretrained import RecurrentPreTrainedModel
from .config import XLNetConfig


class XLNetPreTrainedModel(RecurrentPreTrainedModel):
    """The base of all XLNet classes.

    Args:
        config: An `XLNetConfig`, ours or transformers'.
    """

    config: XLNetConfig
    _no_split_modules = ["XLNetLayer", "AttentionPooling"]
