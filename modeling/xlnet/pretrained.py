"""What transformers needs from every XLNet class."""

from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from ..pretrained import RecurrentPreTrainedModel
from .config import XLNetConfig
from .file_format import weight_converters


class XLNetPreTrainedModel(RecurrentPreTrainedModel):
    """The base of all XLNet classes: initialisation and the stock file format."""

    config: XLNetConfig
    _no_split_modules = ["XLNetLayer", "AttentionPooling"]

    def __init__(self, config: XLNetConfig, *inputs: Any, **kwargs: Any) -> None:
        super().__init__(config, *inputs, **kwargs)
        self._weight_conversions = weight_converters()

    @staticmethod
    def _load_pretrained_model(model: Any, state_dict: Any, files: Any, load_config: Any, *args: Any) -> Any:
        load_config = replace(load_config, weight_mapping=[*(load_config.weight_mapping or []), *weight_converters()])
        result = PreTrainedModel._load_pretrained_model(model, state_dict, files, load_config, *args)
        model._weight_conversions = weight_converters()
        return result

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if any(hasattr(module, name) for name in ("r_w_bias", "summary_bias", "mask_emb")):
            for parameter in module.parameters(recurse=False):
                init.normal_(parameter, std=self.config.initializer_range)
