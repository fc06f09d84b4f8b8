"""Which of our two models a config belongs to."""

from typing import Any

FAMILIES = ("transfo-xl", "xlnet")


def family_of(config: Any) -> str:
    """The `model_type` of our model that a variant derives from. Any other model keeps its own.

    It goes by the base classes' `model_type`, since a class may be a copy that came with a model as remote code.
    """
    inherited = (getattr(cls, "model_type", None) for cls in type(config).__mro__)
    return next((str(name) for name in inherited if name in FAMILIES), str(config.model_type))
