"""Fine-tune XLNet on SQuAD 1.1 or 2.0 with the plain Trainer.

python examples/squad.py --output-dir squad --learning-rate 3e-5 --num-train-epochs 2
python examples/squad.py --output-dir squad_v2 --learning-rate 3e-5 --num-train-epochs 2 --task squad_v2 --head beam
"""

import json
from functools import partial
from pathlib import Path

from datasets import load_dataset
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

from transformers_xl import SquadFormat, XLNetForQuestionAnswering, XLNetForQuestionAnsweringSimple

HEADS = {
    None: AutoModelForQuestionAnswering,
    "simple": XLNetForQuestionAnsweringSimple,
    "beam": XLNetForQuestionAnswering,
}

parser = HfArgumentParser([TrainingArguments])
parser.add_argument("--model", default="xlnet/xlnet-base-cased")
parser.add_argument("--task", default="squad", choices=["squad", "squad_v2"])
parser.add_argument("--head", choices=["simple", "beam"], help="By default the model's own, or else the simple one.")
parser.add_argument("--dataset", help="By default the task's.")
parser.add_argument("--max-length", type=int)
training_arguments, arguments = parser.parse_args_into_dataclasses()

data = load_dataset(arguments.dataset or f"rajpurkar/{arguments.task}")
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = HEADS[arguments.head].from_pretrained(arguments.model)
squad = SquadFormat(model, tokenizer, arguments.task, arguments.max_length)

held_out = squad.features(data["validation"])
trainer = Trainer(
    model,
    training_arguments,
    data_collator=squad.collate,
    train_dataset=squad.features(data["train"], training=True),
    eval_dataset=held_out,
    processing_class=tokenizer,
    compute_metrics=partial(squad.score, data["validation"]),
)
trainer.train()
trainer.save_model()

outputs = trainer.predict(held_out)
if trainer.is_world_process_zero():
    answers = {row["id"]: row["answer"] for row in squad.decode(data["validation"], outputs)}
    Path(training_arguments.output_dir, "predictions.json").write_text(json.dumps(answers, indent=2))
    print(squad.score(data["validation"], outputs))
