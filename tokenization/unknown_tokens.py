"""Counting the tokens that a tokenizer does not know.

A model predicts `<unk>` easily, so a text in an unknown language would get an excellent perplexity.
"""

import base64
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

MAX_UNKNOWN_SHARE = 1 / 3


def count_unknown(tokenizer: Any, text: str, ids: Sequence[int]) -> int:
    """How many of a text's `ids` are unknown. A literal `<unk>` is not, nor is a word that `vocab_size` cut."""
    found = 0 if tokenizer.unk_token_id is None else ids.count(tokenizer.unk_token_id)
    if not found:
        return 0
    cut = tokenizer.count_cut_symbols(text) if hasattr(tokenizer, "count_cut_symbols") else 0
    return max(0, found - text.count(tokenizer.unk_token) - int(cut))


def check_unknown_share(share: float | None, name: str) -> None:
    if share is not None and share > MAX_UNKNOWN_SHARE:
        raise ValueError(
            f"The tokenizer does not know {share:.0%} of the tokens in {name}, so a loss or perplexity would mean "
            "nothing. Use a model for this language, or train one with --tokenizer char or --tokenizer byte."
        )


def symbol_hash(symbol: str) -> int:
    return zlib.crc32(symbol.encode("utf-8", "surrogatepass"))


def pack_hashes(symbols: Iterable[str]) -> str:
    """A short text for `tokenizer_config.json` that can recognise the symbols, but does not spell them out."""
    hashes = sorted(set(map(symbol_hash, symbols)))
    return base64.b64encode(struct.pack(f"<{len(hashes)}I", *hashes)).decode()


def unpack_hashes(packed: str) -> frozenset[int]:
    return frozenset(value for (value,) in struct.iter_unpack("<I", base64.b64decode(packed)))
