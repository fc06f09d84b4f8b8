"""FASTA, the usual format of proteins and DNA: a header line that starts with `>`, and then a sequence's lines."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

SUFFIXES = (".fasta", ".fa", ".faa", ".fna", ".ffn", ".frn", ".fas", ".a2m", ".a3m")
SAMPLE_LINES = 100
_SEQUENCE = re.compile(r"[A-Za-z*.-]+")


def is_fasta(suffix: str, lines: Iterable[str]) -> bool:
    """A suffix is not enough, since `.fa` is also Persian text. Nor is a `>`, since it also begins a quotation."""
    sample = _without_comments(islice(lines, SAMPLE_LINES))
    if not next(sample, "").startswith(">"):
        return False
    body = [line for line in sample if not line.startswith(">")]
    return suffix in SUFFIXES or (bool(body) and all(map(_SEQUENCE.fullmatch, body)))


def fasta_records(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each header with its sequence, if it has one. That is in capitals, since a small letter is the same residue."""
    header, parts = "", list[str]()
    for line in chain(_without_comments(lines), ">"):
        if not line.startswith(">"):
            parts += line.upper().split()
            continue
        if parts:
            yield header, "".join(parts)
        header, parts = line[1:].strip(), []


def _without_comments(lines: Iterable[str]) -> Iterator[str]:
    return (line for line in map(str.strip, lines) if line and not line.startswith(";"))
