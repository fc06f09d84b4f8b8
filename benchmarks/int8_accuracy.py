"""What int8 costs in accuracy: two trained DistilBERT models, and a small Transformer-XL that is trained here."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiment import finish, parser

import transformers_xl as xl

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
READER = "distilbert/distilbert-base-cased-distilled-squad"


def thin_out(source: Path, dest: Path, every: int) -> None:
    """Keep every so many of SQuAD's questions."""
    squad, seen = json.loads(source.read_bytes()), 0
    for paragraph in (paragraph for article in squad["data"] for paragraph in article["paragraphs"]):
        questions = paragraph["qas"]
        paragraph["qas"], seen = questions[-seen % every :: every], seen + len(questions)
    dest.write_text(json.dumps(squad))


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
    "sst2": both(xl.evaluate_task, CLASSIFIER, "sst2", data_dir=data / "glue/SST-2"),
    "squad": both(xl.evaluate_task, READER, "squad", file=folder / "squad.json", max_length=384),
}
finish(arguments.runs, "int8_accuracy", results)
