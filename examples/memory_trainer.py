"""Train a small Transformer-XL with Trainer, carrying its memory from step to step.

python examples/memory_trainer.py --train-file train.txt --validation-file valid.txt --output-dir model
"""

from pathlib import Path

from transformers import AutoModelForCausalLM, HfArgumentParser, TrainingArguments

from transformers_xl import Corpus, MemoryTrainer, NextTokenObjective, TransfoXLConfig, TransfoXLTokenizer

parser = HfArgumentParser([TrainingArguments])
parser.add_argument("--train-file", required=True)
parser.add_argument("--validation-file", required=True)
parser.set_defaults(learning_rate=2e-3)
training_arguments, arguments = parser.parse_args_into_dataclasses()

with Path(arguments.train_file).open(encoding="utf-8") as lines:
    tokenizer = TransfoXLTokenizer.from_text(lines, "word")
config = TransfoXLConfig(
    vocab_size=len(tokenizer),
    n_layer=2,
    d_model=128,
    d_embed=128,
    n_head=4,
    d_head=32,
    d_inner=512,
    div_val=1,
    pre_lnorm=True,
    mem_len=64,
    same_length=False,
    clamp_len=64,
)
trainer = MemoryTrainer(
    AutoModelForCausalLM.from_config(config),
    training_arguments,
    train_dataset=Corpus.from_file(arguments.train_file, tokenizer),
    eval_dataset=Corpus.from_file(arguments.validation_file, tokenizer),
    processing_class=tokenizer,
    objective=NextTokenObjective(tgt_len=64),
    eval_objective=NextTokenObjective(tgt_len=64, mem_len=256),
)
trainer.train(resume_from_checkpoint=training_arguments.resume_from_checkpoint)
print(trainer.evaluate())
trainer.save_model()
