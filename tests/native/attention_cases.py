"""Random inputs for the attention kernel."""

import random

import torch

from transformers_xl.modeling.attention.masks import Mask


def attention_case(seed, longest=700):
    """Queries, keys, values, position keys and the four biases, and a mask. The longest need several tiles."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, heads, width = draw.choice([1, 2, 6]), draw.choice([1, 3]), draw.choice([1, 7, 16, 41, 64, 130])
    length, memory_len = draw.randint(1, longest // 8), draw.choice([0, 5, draw.randint(0, longest)])
    key_len = memory_len + length
    optional = {
        "window": draw.randint(0, key_len),
        "key_mask": torch.rand(batch, key_len) < draw.choice([0.05, 0.8]),
        "segment_ids": torch.randint(3, (batch, key_len)),
        "perm_mask": torch.rand(batch, length, length) < 0.5,
    }
    chosen = {name: value for name, value in optional.items() if draw.random() < 0.5}
    mask = Mask(memory_len, length, torch.device("cpu"), causal=draw.random() < 0.5, **chosen)
    if mask.key_mask is not None and draw.random() < 0.5:
        mask = mask.skipping_padding()
    if draw.random() < 0.3:
        mask = mask.for_queries_at(torch.randint(-1, length + 1, (batch, draw.randint(1, 30))), sees_self=False)
    largest, smallest = mask.distance_range
    shapes = [(batch, heads, count, width) for count in (mask.query_len, key_len, key_len)]
    shapes += [(draw.choice([1, 2 - batch % 2]), heads, largest - smallest + 1, width)]
    shapes += [(heads, width)] * 3 + [(2, heads, width)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes], mask
