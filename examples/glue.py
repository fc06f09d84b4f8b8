"""Fine-tune XLNet on a GLUE task with the Auto classes and Trainer.

python examples/glue.py --task mrpc --output-dir mrpc --learning-rate 2e-5 --per-device-train-batch-size 32
"""

from datasets import load_dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

from transformers_xl import GlueMetric  # Importing the package also makes the Auto classes load its XLNet.

parser = HfArgumentParser([TrainingArguments])
parser.add_argument("--model", default="xlnet/xlnet-base-cased")
parser.add_argument("--dataset", default="nyu-mll/glue")
parser.add_argument("--task", default="mrpc")
training_arguments, arguments = parser.parse_args_into_dataclasses()

data = load_dataset(arguments.dataset, arguments.task)
texts = [column for column in data["train"].column_names if column not in ("label", "idx")]
is_regression = arguments.task == "stsb"
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForSequenceClassification.from_pretrained(
    arguments.model, num_labels=1 if is_regression else len(data["train"].unique("label"))
)
data = data.map(lambda rows: tokenizer(*(rows[text] for text in texts), truncation=True, max_length=128), batched=True)


def compute_metrics(result: EvalPrediction) -> dict[str, float]:
    predictions = result.predictions[:, 0] if is_regression else result.predictions.argmax(axis=1)
    return GlueMetric(arguments.task).compute(predictions=predictions, references=result.label_ids)


trainer = Trainer(
    model,
    training_arguments,
    train_dataset=data["train"],
    eval_dataset=data["validation_matched" if arguments.task == "mnli" else "validation"],
    processing_class=tokenizer,
    compute_metrics=compute_metrics,
)
trainer.train()
print(trainer.evaluate())
trainer.save_model()
