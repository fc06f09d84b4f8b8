import torch
from stand_ins import precision


def test_the_fast_bfloat16_products_are_those_of_autocast():
    layer, inputs = torch.nn.Linear(64, 32), torch.randn(2, 8, 64)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = layer(inputs)
    with precision("bfloat16"):
        actual = layer(inputs)
    assert actual.dtype == torch.bfloat16
    assert (actual == expected).float().mean() > 0.99  # The order of a sum may move it to the next value.
