"""The module names of 0.1.0, by which its pickles of configs and whole models find their classes."""

import sys
from importlib import import_module
from types import ModuleType

PACKAGE = "transformers_xl.modeling"
MOVED = {
    "adaptive": "transfo_xl.adaptive",
    "configuration_transfo_xl": "transfo_xl.config",
    "configuration_xlnet": "xlnet.config",
    "heads_transfo_xl": "transfo_xl.heads",
    "heads_xlnet": "xlnet.heads",
    "heads_xlnet_lm": "xlnet.lm_head",
    "heads_xlnet_qa": "xlnet.qa_heads",
    "modeling_transfo_xl": "transfo_xl.model",
    "modeling_xlnet": "xlnet.model",
    "pooling": "xlnet.pooling",
    "xlnet_format": "xlnet.file_format",
}
DROPPED = {"position_cache": "PositionCache", "positions": "DistanceRange", "stamp": "WeightStamp"}
"""The cache that such a model carried."""


class Dropped:
    def __setstate__(self, state: object) -> None:
        """Keep nothing."""


def register_moved_modules() -> None:
    contents = {old: vars(import_module(f"{PACKAGE}.{new}")) for old, new in MOVED.items()}
    contents |= {old: {name: Dropped} for old, name in DROPPED.items()}
    contents["xlnet_format"] = {**contents["xlnet_format"], "_Reshape": contents["xlnet_format"]["FromStockTensor"]}
    for old, names in contents.items():
        module = sys.modules[f"{PACKAGE}.{old}"] = ModuleType(f"{PACKAGE}.{old}")
        vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})
