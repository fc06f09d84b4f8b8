"""What transformers needs from every Transformer-XL class."""

from typing import cast

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..attention.relative import frequencies
from ..memory import Memory
from ..pretrained import RecurrentPreTrainedModel
from ..remote_code import is_shipped
from .adaptive import AdaptiveEmbedding, AdaptiveSoftmax, Projections
from .config import TransfoXLConfig


class StoredFrequencies(nn.Module):
    """The file format holds the sinusoids' frequencies. The model computes its own, which no cast can round."""

    inv_freq: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", frequencies(width))


class TransfoXLPreTrainedModel(RecurrentPreTrainedModel):
    """The base of all Transformer-XL classes: initialisation and resizing.

    Args:
        config: A `TransfoXLConfig`.
    """

    config: TransfoXLConfig
    _no_split_modules = ["TransfoXLLayer", "AdaptiveEmbedding", "AdaptiveSoftmax"]

    def _draw(self, weight: Tensor) -> None:
        if self.config.init == "uniform":
            init.uniform_(weight, -self.config.init_range, self.config.init_range)
        else:
            init.normal_(weight, std=self.config.init_std)

    def _init_weights(self, module: nn.Module) -> None:
        """The authors' scheme, in the method that transformers has every model define."""
        config = self.config
        if isinstance(module, Projections):
            for projection in module:
                init.normal_(projection, std=config.proj_init_std)
        elif isinstance(module, StoredFrequencies):
            init.copy_(module.inv_freq, frequencies(config.d_model))
        elif isinstance(module, (nn.Linear, nn.Embedding, nn.LayerNorm)):
            for name, parameter in module.named_parameters(recurse=False):
                if name == "bias":
                    init.zeros_(parameter)
                elif isinstance(module, nn.LayerNorm):
                    init.normal_(parameter, mean=1.0, std=config.init_std)
                else:
                    self._draw(parameter)
        else:
            super()._init_weights(module)

    def get_submodule(self, target: str) -> nn.Module:
        """PEFT's prompt tuning asks for BERT's embedding. Failing that it takes a bare table, and misses the scale.

        Args:
            target: A dotted path.
        """
        if target == "embeddings.word_embeddings" and not hasattr(self, "embeddings"):
            return self.get_input_embeddings()
        return super().get_submodule(target)

    def resize_token_embeddings(  # type: ignore[override]
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
        layer: int = -1,
    ) -> nn.Module:
        """Grow or shrink one cluster, by default the last, so that the vocabulary has `new_num_tokens` tokens.

        Args:
            new_num_tokens: The new size of the vocabulary.
            pad_to_multiple_of: Round that size up to a multiple of this.
            mean_resizing: Draw new rows around the old ones' mean.
            layer: The table that changes.
        """
        config, embedding = self.config, cast(AdaptiveEmbedding, self.get_input_embeddings())
        size = config.vocab_size if new_num_tokens is None else new_num_tokens
        if pad_to_multiple_of:
            size = -(-size // pad_to_multiple_of) * pad_to_multiple_of
        growth, table = size - config.vocab_size, range(len(embedding.emb_layers))[layer]
        cluster = table if config.div_val > 1 else len(config.clusters) - 1
        if not growth:
            return embedding
        if len(config.clusters[cluster]) + growth < 1:
            raise ValueError(f"A vocabulary of {size} tokens would leave cluster {cluster} empty.")

        old = cast(nn.Embedding, embedding.emb_layers[table])
        rows = old.num_embeddings + growth
        embedding.emb_layers[table] = self._get_resized_embeddings(old, rows, mean_resizing=mean_resizing)
        for softmax in (module for module in self.children() if isinstance(module, AdaptiveSoftmax)):
            head = cast(nn.Linear, softmax.out_layers[table])
            softmax.out_layers[table] = self._get_resized_lm_head(head, rows, mean_resizing=mean_resizing)
        config.cutoffs = [cutoff + growth * (index >= cluster) for index, cutoff in enumerate(config.cutoffs or [])]
        config.vocab_size = embedding.num_embeddings = size
        self.tie_weights()
        return embedding

    @classmethod
    def register_for_auto_class(cls, auto_class: str | type = "AutoModel") -> None:
        if not is_shipped(cls):  # The config saves the code of these. A subclass has to ask.
            super().register_for_auto_class(auto_class)

    def reset_memory_length(self, mem_len: int) -> None:
        """Set the config's `mem_len`.

        Args:
            mem_len: How many past positions each layer remembers from now on.
        """
        self.config.mem_len = mem_len

    def init_mems(self, bsz: int) -> Memory | None:
        """The memory that a call without `mems` starts from, or None if it starts with none.

        Args:
            bsz: The batch size.
        """
        config = self.config
        if not (config.zero_init_mems and config.mem_len):
            return None
        shape = (config.mem_len, bsz, config.d_model)
        return Memory(torch.zeros(shape, dtype=self.dtype, device=self.device) for _ in range(config.n_layer))
