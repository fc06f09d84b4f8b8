"""Telling from a vocabulary whether its corpus was lower-cased."""

import re
from collections.abc import Iterable

MARKER = re.compile(r"</?\w+>|\[[A-Z]+\]")
"""A symbol that is no text, such as `<UNK>`, `</S>` or the byte `<0xE6>`."""
MIN_CAPITALISED_SHARE = 0.02
"""About a third of a cased vocabulary has capitals. A few may be left in an uncased one, such as the `TM` of `™`."""


def is_lower_case(symbols: Iterable[str]) -> bool | None:
    """None if there are too few capitals to tell. A script without letter case needs no lower-casing."""
    cased = [symbol for symbol in symbols if symbol.lower() != symbol.upper() and not MARKER.fullmatch(symbol)]
    capitalised = sum(symbol != symbol.lower() for symbol in cased)
    return None if 0 < capitalised < MIN_CAPITALISED_SHARE * len(cased) else bool(cased) and not capitalised
