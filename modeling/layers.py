"""Small things that the layers of both models need."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def mark_used(output: Tensor, *parameters: Tensor) -> Tensor:
    """Give a zero gradient to parameters that this input does not reach, because DDP waits for all of them."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized() and torch.is_grad_enabled()):
        return output
    return output + sum(parameter.flatten()[0] * 0 for parameter in parameters)


class VariationalDropout(nn.Dropout):
    """Drops the same features at every position of a row [B, T, C] (Gal and Ghahramani, 2016)."""

    def forward(self, input: Tensor) -> Tensor:
        return input * F.dropout(torch.ones_like(input[:, :1]), self.p) if self.training and self.p else input


def drop_words(embedded: Tensor, input_ids: Tensor, vocab_size: int, probability: float) -> Tensor:
    """Drop each word of the vocabulary wherever it occurs in [B, T, C] (Merity et al., 2017, section 4.3)."""
    return embedded * F.dropout(embedded.new_ones(vocab_size, 1), probability)[input_ids.to(embedded.device)]
