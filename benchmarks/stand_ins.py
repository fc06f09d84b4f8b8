"""The main jobs on trained XLNets. The weights are stand-ins: two DistilBERTs, through examples/bert_to_xlnet.py.

Run `make` first. The other parts can then be run singly, for either model or both.
"""

import json
import runpy
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from experiment import finish, parser
from torch.utils._python_dispatch import TorchDispatchMode

import transformers_xl as xl

ORIGINALS = {
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "squad": "distilbert/distilbert-base-cased-distilled-squad",
}
TRAIN_FILES = {"sst2": ["glue/SST-2/train.tsv", "movie-reviews/train.jsonl.gz"], "squad": ["squad/train-v2.0.json"]}
MEASURES = {"sst2": ["accuracy"], "squad": ["f1", "exact"]}
MAX_LENGTHS = {"sst2": 128, "squad": 384}
SAMPLE_ROWS = {"sst2": 128, "squad": 32}
"""How many answers are compared one by one."""
SEEDS = 0, 1, 2
SHORT_RUN = {"max_steps": 30, "warmup_steps": 3, "eval_strategy": "no", "save_strategy": "no"}


def thin_out(source: Path, dest: Path, every: int) -> None:
    """Keep every so many of SQuAD's questions."""
    squad, seen = json.loads(source.read_bytes()), 0
    for paragraph in (paragraph for article in squad["data"] for paragraph in article["paragraphs"]):
        questions = paragraph["qas"]
        paragraph["qas"], seen = questions[-seen % every :: every], seen + len(questions)
    dest.write_text(json.dumps(squad))


def sentences(file: Path) -> list[dict[str, Any]]:
    rows = (line.split("\t") for line in file.read_text(encoding="utf-8").splitlines()[1:])
    return [{"text": text, "label": int(label)} for text, label in rows]


class Float32Products(TorchDispatchMode):
    """bfloat16 instructions multiply rounded operands, add in float32 and round the sum. So does this, without them.

    PyTorch's own fallback is too slow to score a whole data set.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = op._schema.name in ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
        if is_product and args[0].dtype == torch.bfloat16 and not kwargs:
            return op(*(operand.float() for operand in args)).bfloat16()
        return op(*args, **(kwargs or {}))


@contextmanager
def precision(name: str) -> Iterator[dict[str, bool]]:
    """Yields a job's options. bfloat16 is the autocast of `--bf16`, which many processors would refuse."""
    if name == "bfloat16":
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), Float32Products():
            yield {}
    else:
        yield {"int8": name == "int8"}


@dataclass
class StandIn:
    """Each part is a method, which returns its figures."""

    task: str
    data: Path
    runs: Path
    every: int

    @property
    def folder(self) -> Path:
        return self.runs / self.task

    @property
    def dev_file(self) -> Path:
        if self.task == "sst2":
            return self.data / "glue/SST-2/dev.tsv"
        thin_out(self.data / "squad/dev-v1.1.json", file := self.runs / f"squad-dev-{self.every}.json", self.every)
        return file

    def _sample(self) -> list[dict[str, str]]:
        """Inputs from all over the development set."""
        if self.task == "sst2":
            rows = [{"text": row["text"]} for row in sentences(self.dev_file)]
        else:
            passages = (
                own for article in json.loads(self.dev_file.read_bytes())["data"] for own in article["paragraphs"]
            )
            rows = [
                {"question": asked["question"], "context": own["context"]} for own in passages for asked in own["qas"]
            ]
        count = SAMPLE_ROWS[self.task]
        return list(islice(rows[:: max(len(rows) // count, 1)], count))

    def _score(self, model: Any, **options: Any) -> dict[str, float]:
        scores = xl.evaluate_task(model, self.task, file=self.dev_file, max_length=MAX_LENGTHS[self.task], **options)
        return {name: scores[name] for name in (*MEASURES[self.task], "examples")}

    def _predict(self, **options: Any) -> list[dict[str, Any]]:
        options |= {"task": self.task, "max_length": MAX_LENGTHS[self.task]}
        return xl.predict(self.folder, self._sample(), **options)["predictions"]

    def _changed(self, expected: list[dict[str, Any]], actual: list[dict[str, Any]]) -> dict[str, int]:
        key = "label" if self.task == "sst2" else "answer"
        changed = sum(one[key] != other[key] for one, other in zip(expected, actual, strict=True))
        return {"predictions": len(actual), "changed_predictions": changed}

    def _finetune(self, name: str, **options: Any) -> dict[str, float]:
        scores = xl.finetune(
            task=self.task,
            model=self.folder,
            train_file=self.data / TRAIN_FILES[self.task][0],
            validation_file=self.dev_file,
            max_length=MAX_LENGTHS[self.task],
            output_dir=self.runs / f"{self.task}-{name}",
            overwrite_output_dir=True,
            gradient_accumulation_steps=1,
            **SHORT_RUN,
            **options,
        )
        return {name: scores[name] for name in (*MEASURES[self.task], "examples")}

    def make(self) -> dict[str, Any]:
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples/bert_to_xlnet.py"))
        files = [str(self.data / name) for name in TRAIN_FILES[self.task]]
        example["main"](["--model", ORIGINALS[self.task], "--output-dir", str(self.folder), "--train-file", *files])
        return {"folder": str(self.folder)}

    def precisions(self) -> dict[str, Any]:
        """`evaluate` in each precision, and how many answers of `predict` differ from those in float32."""
        results, answers = {}, {}
        for name in ("float32", "int8", "bfloat16"):
            with precision(name) as options:
                answers[name] = self._predict(**options)
                results[name] = self._score(self.folder, **options) | self._changed(answers["float32"], answers[name])
            print(name, results[name], flush=True)
        return results

    def compare(self) -> dict[str, Any]:
        file = self.runs / f"{self.task}-sample.jsonl"
        file.write_text("\n".join(map(json.dumps, self._sample())))
        return xl.compare(self.folder, file, max_length=MAX_LENGTHS[self.task])

    def export(self) -> dict[str, Any]:
        """The exported folder's own code, under ONNX Runtime, against `predict`."""
        folder = self.runs / f"{self.task}-onnx"
        exported = xl.export_model(
            self.folder, folder, task=self.task, max_length=MAX_LENGTHS[self.task], overwrite=True
        )
        predictor = runpy.run_path(str(folder / "predictor.py"))["Predictor"](folder)
        served = [predictor.predict(**row) for row in self._sample()]
        return {"largest_difference": exported["largest_difference"], **self._changed(self._predict(), served)}

    def finetune(self) -> dict[str, Any]:
        """LoRA for the classifier, and both heads for the reader. The beam-search head is new, so it learns faster."""
        if self.task == "sst2":
            return {"lora": self._finetune("lora", lora=True, per_device_train_batch_size=16)}
        rates = {"simple": {}, "beam": {"learning_rate": 5e-4, "layer_decay": 0.5}}
        return {
            head: self._finetune(head, qa_head=head, per_device_train_batch_size=4, **own)
            for head, own in rates.items()
        }

    def stock(self) -> dict[str, Any]:
        """The plain Trainer teaches a new classifier to transformers' class and to ours, from the same weights."""
        if self.task != "sst2":
            return {}
        results = {}
        for name, package in (("stock", transformers), ("ours", xl)):
            scores = [self._train_new_head(package.XLNetForSequenceClassification, seed) for seed in SEEDS]
            results[name] = {"accuracies": scores, "mean": statistics.mean(scores), "sd": statistics.stdev(scores)}
        return results

    def _train_new_head(self, model_class: Any, seed: int) -> float:
        tokenizer, model = (
            transformers.AutoTokenizer.from_pretrained(self.folder),
            model_class.from_pretrained(self.folder),
        )
        torch.manual_seed(seed)
        model.sequence_summary.summary.reset_parameters()
        model.logits_proj.reset_parameters()
        train, dev = (
            [{**tokenizer(row["text"]), "label": row["label"]} for row in rows]
            for rows in (sentences(self.data / TRAIN_FILES["sst2"][0])[:4000], sentences(self.dev_file))
        )
        recipe = {
            "learning_rate": 3e-5,
            "per_device_train_batch_size": 16,
            "train_sampling_strategy": "group_by_length",
        }
        arguments = transformers.TrainingArguments(self.runs / "sst2-trainer", seed=seed, **recipe, **SHORT_RUN)
        model.config.use_mems_eval = False  # Trainer would gather them with the logits.
        trainer = transformers.Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)
        trainer.train()
        output = trainer.predict(dev)
        return float((output.predictions.argmax(axis=1) == output.label_ids).mean())


PARTS = "make", "precisions", "compare", "export", "finetune", "stock"


def main(words: list[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--data", type=Path, required=True, help="a folder with glue/SST-2, movie-reviews and squad")
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument("--tasks", nargs="+", choices=ORIGINALS, default=list(ORIGINALS))
    options.add_argument("--every", type=int, default=16, help="score one in so many of SQuAD's questions")
    arguments = options.parse_args(words)
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for task in arguments.tasks:
        stand_in = StandIn(task, arguments.data, arguments.runs, arguments.every)
        for part in arguments.parts:
            if part != "make" and not stand_in.folder.is_dir():
                options.error(f"there is no {stand_in.folder}: run the part `make` first")
            if results := getattr(stand_in, part)():
                finish(arguments.runs, f"stand_in_{task}_{part}", results)


if __name__ == "__main__":
    main()
