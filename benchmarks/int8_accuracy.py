"""What int8 costs in accuracy: two trained DistilBERT models, and a small Transformer-XL that is trained here."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiment import finish, parser
from stand_ins import ORIGINALS, thin_out

import transformers_xl as xl


def both(evaluate: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> dict[str, Any]:
    return {name: evaluate(*arguments, **options, int8=name == "int8") for name in ("float32", "int8")}


options = parser(__doc__)
options.add_argument("--data", type=Path, required=True, help="a folder with glue/SST-2, squad and ptb")
options.add_argument("--every", type=int, default=16, help="score one in so many of SQuAD's questions")
arguments = options.parse_args()
data, folder = arguments.data, arguments.runs / "int8"
folder.mkdir(parents=True, exist_ok=True)

thin_out(data / "squad/dev-v1.1.json", folder / "squad.json", arguments.every)
corpus = next(data.glob("ptb/ptb.train.txt*"))
xl.train(preset="transfo-xl-tiny", train_file=corpus, output_dir=folder / "ptb", overwrite_output_dir=True)
results = {
    "ptb": both(xl.evaluate_file, folder / "ptb", data / "ptb/ptb.test.txt", batch_size=10),
    "sst2": both(xl.evaluate_task, ORIGINALS["sst2"], "sst2", data_dir=data / "glue/SST-2"),
    "squad": both(xl.evaluate_task, ORIGINALS["squad"], "squad", file=folder / "squad.json", max_length=384),
}
finish(arguments.runs, "int8_accuracy", results)
