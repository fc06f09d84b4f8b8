"""Rows of token ids, and tables of them."""

import numpy as np
import pandas

ROWS = [[1 + (first + step) % 20 for step in range(5 + first % 9)] for first in range(60)]
ON_IDS = {"vocab_size": None}


def write_rows(name, rows=ROWS, column="input_ids"):
    frame = pandas.DataFrame({"user": range(len(rows)), column: rows})
    if name.endswith(".jsonl"):
        frame.to_json(name, orient="records", lines=True)
    elif name.endswith(".parquet"):
        frame.to_parquet(name)
    else:
        cells = {
            "lists.csv": rows,
            "arrays.csv": map(np.array, rows),
            "bare.tsv": (" ".join(map(str, r)) for r in rows),
        }
        frame.assign(**{column: list(cells[name])}).to_csv(name, sep="\t" if "tsv" in name else ",", index=False)
    return name
