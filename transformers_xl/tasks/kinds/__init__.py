"""One module for each kind of task, with its reading, encoding, decoding and scores. `../catalogue.py` lists them.

A kind has an `Example`, a `Format` and a `Task`. An exported folder gets a copy of the first two and of all that they
use, so those need only NumPy and tokenizers.
"""
