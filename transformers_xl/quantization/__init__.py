"""int8 models: the layer, the copy that `quantize` makes, and its stored format."""
