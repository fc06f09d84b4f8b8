"""How each kind of task meets a model: examples become features, and the model's outputs become predictions."""
