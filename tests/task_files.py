"""Reading a file as a job on a task would."""

from dataclasses import dataclass
from pathlib import Path

from transformers_xl.tables.report import ReadReport
from transformers_xl.tasks.configuring import task_for
from transformers_xl.tasks.options import DataOptions, LabelOptions
from transformers_xl.tasks.splits import TaskData

CASES = Path(__file__).parent / "tasks" / "cases"
SHORT_NAMES = {
    "text": "text_column",
    "pair": "text_pair_column",
    "label": "label_column",
    "separator": "label_separator",
}


@dataclass
class ReadingOptions(DataOptions, LabelOptions):
    pass


def data_of(task, data_dir=None, files=None, **options):
    given = ReadingOptions(data_dir=data_dir, **{SHORT_NAMES.get(name, name): own for name, own in options.items()})
    return TaskData(task_for(given, task), given, files or {})


def read(task, path, split="train", **options):
    return data_of(task, files={split: path}, **options).read(split)[""]


def fields(part, *names):
    """`label` is an example's only label."""
    rows = ({"label": next(iter(example.labels), None), **vars(example)} for example in part.examples)
    return [tuple(row[name] for name in names) for row in rows]


def names_in(task, part):
    return data_of(task).task.label_names(part.examples, part.report)


def targets(task, part, names):
    return [row.target for row in data_of(task).task.with_targets(part.examples, names, part.report.classes)]


def unlabelled(task, path, known=(), **options):
    data = data_of(task, files={"test": path}, **options)
    return list(data.task.read(data.given["test"], False, ReadReport(), known))
