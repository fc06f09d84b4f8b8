"""What transformers needs from every Transformer-XL class."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..attention.positions import frequencies
from ..memory import Memory
from ..pretrained import RecurrentPreTrainedModel
from .adaptive import AdaptiveEmbedding, AdaptiveSoftmax, Projections
from .config import REMOTE_CLASSES, TransfoXLConfig


class StoredFrequencies(nn.Module):
    """The file format holds the sinusoids' frequencies. The model computes its own, which no cast can round."""

    inv_freq: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", frequencies(width))


class TransfoXLPreTrainedModel(RecurrentPreTrainedModel):
    """The base of all Transformer-XL classes: initialisation and resizing."""

    config: TransfoXLConfig
    _no_split_modules = ["TransfoXLLayer", "AdaptiveEmbedding", "AdaptiveSoftmax"]

    def _init_weights(self, module: nn.Module) -> None:
        config = self.config

        def draw(weight: Tensor) -> None:
            if config.init == "uniform":
                init.uniform_(weight, -config.init_range, config.init_range)
            else:
                init.normal_(weight, std=config.init_std)

        if isinstance(module, Projections):
            for projection in module:
                init.normal_(projection, std=config.proj_init_std)
        elif isinstance(module, StoredFrequencies):
            init.copy_(module.inv_freq, frequencies(config.d_model))
        elif isinstance(module, nn.LayerNorm):
            init.normal_(module.weight, mean=1.0, std=config.init_std)
            init.zeros_(module.bias)
        elif isinstance(module, (nn.Linear, nn.Embedding, AdaptiveSoftmax)) or hasattr(module, "r_w_bias"):
            for name, parameter in module.named_parameters(recurse=False):
                (init.zeros_ if name in ("bias", "cluster_bias") else draw)(parameter)
        else:
            super()._init_weights(module)

    def resize_token_embeddings(  # type: ignore[override]
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
        layer: int = -1,
    ) -> nn.Module:
        """Grow or shrink one cluster, by default the last, so that the vocabulary has `new_num_tokens` tokens."""
        config, embedding = self.config, cast(AdaptiveEmbedding, self.get_input_embeddings())
        size = config.vocab_size if new_num_tokens is None else new_num_tokens
        if pad_to_multiple_of:
            size = -(-size // pad_to_multiple_of) * pad_to_multiple_of
        growth, table = size - config.vocab_size, range(len(embedding.emb_layers))[layer]
        cluster = table if config.div_val > 1 else len(config.clusters) - 1
        if len(config.clusters[cluster]) + growth < 1:
            raise ValueError(f"A vocabulary of {size} tokens would leave cluster {cluster} empty.")
        if not growth:
            return embedding

        old = cast(nn.Embedding, embedding.emb_layers[table])
        rows = old.num_embeddings + growth
        embedding.emb_layers[table] = self._get_resized_embeddings(old, rows, mean_resizing=mean_resizing)
        for softmax in (module for module in self.children() if isinstance(module, AdaptiveSoftmax)):
            head = cast(nn.Linear, softmax.out_layers[table])
            softmax.out_layers[table] = self._get_resized_lm_head(head, rows, mean_resizing=mean_resizing)
        config.cutoffs = [cutoff + growth * (index >= cluster) for index, cutoff in enumerate(config.cutoffs or [])]
        config.vocab_size = size
        self.tie_weights()
        return embedding

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        if cls.__name__ not in REMOTE_CLASSES.values():  # The config saves the code of these. A subclass has to ask.
            super().register_for_auto_class(auto_class)  # type: ignore[no-untyped-call]

    def reset_memory_length(self, mem_len: int) -> None:
        self.config.mem_len = mem_len

    def init_mems(self, bsz: int) -> Memory | None:
        """The memory that a call without `mems` starts from, or None if it starts with none."""
        config = self.config
        if not (config.zero_init_mems and config.mem_len):
            return None
        shape = (config.mem_len, bsz, config.d_model)
        return Memory(torch.zeros(shape, dtype=self.dtype, device=self.device) for _ in range(config.n_layer))
