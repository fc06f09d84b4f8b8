"""Fine-tune XLNet on SQuAD 1.1 with the Auto classes and Trainer.

python examples/squad.py --output-dir squad --learning-rate 3e-5 --num-train-epochs 2
"""

from datasets import load_dataset
from transformers import (
    AutoModelForQuestionAnswering,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    pipeline,
)

from transformers_xl import SquadMetric  # Importing the package also registers its XLNet and the pipeline.

parser = HfArgumentParser([TrainingArguments])
parser.add_argument("--model", default="xlnet/xlnet-base-cased")
parser.add_argument("--dataset", default="rajpurkar/squad")
training_arguments, arguments = parser.parse_args_into_dataclasses()

data = load_dataset(arguments.dataset)
tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="right")  # So that padding moves no answer.
model = AutoModelForQuestionAnswering.from_pretrained(arguments.model)


def windows(rows: dict) -> dict:
    """XLNet reads the passage first. A window that lacks the answer points at <cls>, its last token."""
    encoded = tokenizer(
        rows["context"],
        rows["question"],
        truncation="only_first",
        max_length=512,
        stride=128,
        return_overflowing_tokens=True,
    )
    encoded["start_positions"], encoded["end_positions"] = [], []
    for window, row in enumerate(encoded.pop("overflow_to_sample_mapping")):
        start, text = rows["answers"][row]["answer_start"][0], rows["answers"][row]["text"][0]
        span = [encoded.char_to_token(window, character, 0) for character in (start, start + len(text.rstrip()) - 1)]
        first, last = [len(encoded["input_ids"][window]) - 1] * 2 if None in span else span
        encoded["start_positions"].append(first)
        encoded["end_positions"].append(last)
    return encoded


features = data["train"].map(windows, batched=True, remove_columns=data["train"].column_names)
trainer = Trainer(model, training_arguments, train_dataset=features, processing_class=tokenizer)
trainer.train()
trainer.save_model()

held_out = list(data["validation"])
answers = pipeline("question-answering", model=model.eval(), tokenizer=tokenizer)(held_out, batch_size=16)
predictions = [
    {"id": row["id"], "prediction_text": found["answer"]} for row, found in zip(held_out, answers, strict=True)
]
references = [{"id": row["id"], "answers": row["answers"]} for row in held_out]
print(SquadMetric().compute(predictions=predictions, references=references))
