"""A regression's labels."""

import pandas as pd
import pytest
from task_files import read, targets

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", None])
def test_a_point_that_may_mark_thousands_is_refused_in_every_format(suffix):
    def table(labels):
        frame = pd.DataFrame({"text": ["a", "b"], "label": labels})
        frame.to_csv("a.csv"), frame.to_json("a.jsonl", orient="records", lines=True), frame.to_parquet("a.parquet")
        return f"a.{suffix}" if suffix else frame

    with pytest.raises(ValueError, match="decimals or thousands"):
        read("regression", table(["950", "1.200"]))
    assert targets("regression", read("regression", table([950, 1.234])), []) == [950, 1.234]
