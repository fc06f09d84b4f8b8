"""What every head's `forward` has in common with its base model's."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import cast

from ..outputs import Forward, honours_return_dict


def head_of(base_forward: Callable[..., object]) -> Callable[[Forward], Forward]:
    """Decorate a head's `forward`, whose docstring ends in `Args:` for the arguments that are its own.

    The base model's entries are added for the others. `return_dict` is honoured. And any keyword may be None, because
    other libraries pass `head_mask=None` or `position_ids=None` to whatever model they have.
    """
    entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n        .*)*)", inspect.getdoc(base_forward) or "", re.MULTILINE)

    def decorate(forward: Forward) -> Forward:
        names, call = frozenset(inspect.signature(forward).parameters), honours_return_dict(forward)

        @wraps(forward)
        def without_unset(*args: object, **kwargs: object) -> object:
            return call(*args, **{name: value for name, value in kwargs.items() if value is not None or name in names})

        own = inspect.getdoc(forward) or ""
        shared = [
            f"    {name}: {text}"
            for group, text in entries
            for name in group.split(", ")
            if name in names and f"\n    {name}:" not in own
        ]
        without_unset.__doc__ = "\n".join([own, *shared])
        return cast(Forward, without_unset)

    return decorate
