"""Making plain transformers or PEFT refuse a saved file that it would run with other answers.

Both skip a setting that they do not know. So a note is appended to the value of one that they check, and they show it
in their error. Our classes remove the note.
"""

from collections.abc import Mapping
from typing import Any

_NOTE = " (cannot be run here: "
WITHOUT_HEAD = {"XLNetModel", "XLNetLMHeadModel"}
WITHOUT_POOLING = WITHOUT_HEAD | {
    "XLNetForTokenClassification",
    "XLNetForQuestionAnswering",
    "XLNetForQuestionAnsweringSimple",
}
"""Any other name in `architectures` may have these parts, since it may be a user's own subclass."""


def guarded(value: str, lacking: str) -> str:
    advice = "`import transformers_xl` first, and load it with an Auto class or with that package's own"
    return f"{value}{_NOTE}it needs {lacking}. {advice})"


def unguarded(value: str) -> str:
    return value.partition(_NOTE)[0]


def stock_pools_padding(fields: Mapping[str, Any], padding_side: str) -> bool:
    """Whether transformers would pool padding on this side, under the config with these fields."""
    safe_side = {"last": "left", "cls_index": "left", "first": "right"}.get(fields.get("summary_type", "last"))
    return padding_side != safe_side


def what_stock_lacks(fields: Mapping[str, Any], padding_side: str = "left") -> list[str]:
    """The options of a saved config with which transformers' own XLNet would fail, or give other answers."""
    pools = set(fields.get("architectures") or ()) - WITHOUT_POOLING
    skips_padding = pools and fields.get("summary_skips_padding") is True
    uses = {
        "a free head width": fields["n_head"] * fields["d_head"] != fields["d_model"],
        "attention pooling": pools and fields.get("summary_type") == "attn",
        "pooling that skips padding": skips_padding and stock_pools_padding(fields, padding_side),
        "reading in segments": fields.get("segment_len"),
    }
    return [name for name, is_used in uses.items() if is_used]
