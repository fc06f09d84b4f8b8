"""Each option of Trainer works, or is refused: under the plain Trainer, `MemoryTrainer` and the jobs."""

import dataclasses
import inspect
import json
from pathlib import Path

import datasets
import pytest
import torch
from helpers import VOCAB, close, saved_with_tokenizer, tiny, tokens
from short_runs import logged, run, weights
from transformers import Trainer, TrainingArguments

import transformers_xl as xl
from transformers_xl.training import supported

LANGUAGE_MODELS = [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel]
CHANGES_THE_WEIGHTS = {
    "per_device_train_batch_size": 4,
    "max_steps": 3,
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "warmup_steps": 1,
    "optim": "sgd",
    "weight_decay": 0.5,
    "adam_beta1": 0.1,
    "adam_beta2": 0.1,
    "adam_epsilon": 0.1,
    "gradient_accumulation_steps": 2,
    "max_grad_norm": 1e-9,
    "bf16": True,
    "neftune_noise_alpha": 5.0,
}
KEEPS_THE_WEIGHTS = {
    "gradient_checkpointing": True,
    "torch_empty_cache_steps": 1,
    "use_cache": True,
    "dataloader_drop_last": True,
    "remove_unused_columns": False,
    "eval_on_start": True,
    "eval_accumulation_steps": 1,
    "eval_use_gather_object": True,
    "save_on_each_node": True,
    "skip_memory_metrics": False,
    "include_num_input_tokens_seen": "non_padding",
}
REFUSED_WITH_MEMORY = {
    "batch_eval_metrics": True,
    "include_for_metrics": ["inputs"],
    "eval_do_concat_batches": False,
    "bf16_full_eval": True,
    "fp16_full_eval": True,
    "label_names": ["shift_labels"],
    "length_column_name": "size",
    "enable_jit_checkpoint": True,
    "hub_strategy": "all_checkpoints",
    "label_smoothing_factor": 0.1,
    "auto_find_batch_size": True,
    "train_sampling_strategy": "group_by_length",
    "dataloader_in_order": False,
    "use_liger_kernel": True,
}


def arguments(**options):
    usual = {"use_cpu": True, "max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    return TrainingArguments("out", **usual | {"disable_tqdm": True, "save_strategy": "no"} | options)


def memory_trainer(cls, *more, constructor=(), **options):
    corpus = xl.Corpus.from_ids(torch.arange(300) * 7 % VOCAB)
    objective = xl.NextTokenObjective(8, model_type=cls.config_class.model_type)
    data = {"train_dataset": corpus, "eval_dataset": corpus, "objective": objective}
    return xl.MemoryTrainer(tiny(cls, n_layer=1), arguments(**options), *more, **data, **dict(constructor))


def plain_trainer(cls, **options):
    rows = [{"input_ids": [9 + (row * step) % 50 for step in range(8)]} for row in range(1, 9)]
    if cls is xl.TransfoXLLMHeadModel:
        rows = [row | {"labels": row["input_ids"]} for row in rows]
    else:
        order = {"perm_mask": torch.ones(8, 8).triu(), "target_positions": torch.arange(8)}
        rows = [row | order | {"labels": row["input_ids"]} for row in rows]
    return Trainer(tiny(cls, n_layer=1), arguments(**options), train_dataset=rows, eval_dataset=rows)


def trained(trainer):
    trainer.train()
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()])


@pytest.mark.parametrize("make", [memory_trainer, plain_trainer])
@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
def test_options_have_their_effect_and_no_other(cls, make):
    usual = trained(make(cls))
    for name, value in CHANGES_THE_WEIGHTS.items():
        assert (trained(make(cls, **{name: value})) - usual).abs().max() > 1e-4, name
    for name, value in KEEPS_THE_WEIGHTS.items():
        assert torch.allclose(trained(make(cls, **{name: value})), usual, atol=1e-5), name


def test_every_rule_names_an_option_of_trainer_s():
    rules = {*supported.EVERY_TRAINER, *supported.WITH_MEMORY, *supported.ON_TASKS}
    assert rules <= {field.name for field in dataclasses.fields(TrainingArguments)}


def test_every_argument_of_the_constructor_has_been_considered():
    honoured = {"self", "model", "args", "train_dataset", "eval_dataset", "processing_class", "model_init"}
    honoured |= {"callbacks", "optimizers", "optimizer_cls_and_kwargs"}
    refused = set(inspect.signature(Trainer.__init__).parameters) - honoured
    assert len(refused) == 4
    for name in refused:
        with pytest.raises(ValueError, match=f"does not support {name}"):
            memory_trainer(xl.TransfoXLLMHeadModel, constructor={name: print})
    with pytest.raises(ValueError, match="data_collator"):
        memory_trainer(xl.TransfoXLLMHeadModel, print)
    sgd = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.01})}
    cls = xl.TransfoXLLMHeadModel
    close(trained(memory_trainer(cls, constructor=sgd)), trained(memory_trainer(cls, optim="sgd")), 0)


@pytest.mark.parametrize("name, value", REFUSED_WITH_MEMORY.items())
def test_what_memory_trainer_cannot_honour_is_refused(name, value):
    with pytest.raises(ValueError, match=name.replace("_", "[-_]")):
        memory_trainer(xl.TransfoXLLMHeadModel, **{name: value})


def test_memory_trainer_keeps_lanes_whole_counts_every_token_and_has_no_predictions():
    with pytest.raises(ValueError, match="split_batches"):
        memory_trainer(xl.XLNetLMHeadModel, accelerator_config={"split_batches": True})
    trainer = memory_trainer(xl.TransfoXLLMHeadModel, include_num_input_tokens_seen="non_padding")
    trainer.processing_class = xl.TransfoXLTokenizer.from_text(["a"])  # It pads with 0, which the corpus has.
    trainer.train()
    assert trainer.state.num_input_tokens_seen == 2 * 2 * 8
    with pytest.raises(NotImplementedError, match="evaluate"):
        trainer.predict(trainer.eval_dataset)


@pytest.mark.parametrize("cls", [*LANGUAGE_MODELS, xl.XLNetForQuestionAnswering, xl.XLNetForQuestionAnsweringSimple])
def test_label_smoothing_is_refused_where_trainer_gets_it_wrong(cls):
    with pytest.raises(ValueError, match="label_smoothing_factor"):
        Trainer(tiny(cls), arguments(label_smoothing_factor=0.1))


@pytest.mark.parametrize("cls", [xl.TransfoXLForSequenceClassification, xl.XLNetForTokenClassification])
def test_label_smoothing_works_for_classes(cls):
    model, ids = tiny(cls, num_labels=3), tokens(2, 5)
    logits = model(ids).logits
    labels = torch.randint(3, logits.shape[:-1])
    loss = Trainer(model, arguments(label_smoothing_factor=0.1)).compute_loss(
        model, {"input_ids": ids, "labels": labels}
    )
    close(loss, torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), label_smoothing=0.1))
    with pytest.raises(ValueError, match="single classes"):
        Trainer(tiny(cls, num_labels=1), arguments(label_smoothing_factor=0.1))


def test_the_plain_trainer_passes_shift_labels_on():
    model, ids = tiny(xl.TransfoXLLMHeadModel), tokens(2, 7)
    columns = {"input_ids": ids[:, :-1], "labels": ids[:, :-1], "shift_labels": ids[:, 1:]}
    rows = datasets.Dataset.from_dict({name: column.tolist() for name, column in columns.items()})
    loss = Trainer(model, arguments()).evaluate(rows)["eval_loss"]
    assert loss == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-5)


@pytest.mark.parametrize(
    "job, metric, best", [("train", "perplexity", min), ("pretrain", "bits_per_token", min), ("finetune", "mse", min)]
)
def test_each_metric_knows_its_direction(job, metric, best):
    data = {"validation_file": "valid.txt"}
    if job == "finetune":
        for name in ("rows.csv", "valid.csv"):
            Path(name).write_text(Path(name).read_text().replace(",coal", ",1").replace(",other", ",5"))
        data = {"validation_file": "valid.csv", "task": "regression"}
    results = run(job, **data, eval_steps=2, metric_for_best_model=metric, load_best_model_at_end=True)
    scores = logged(key=f"eval_{metric}")
    assert results[metric] == pytest.approx(best(scores), rel=1e-4) and len(set(scores)) == 3
    close(
        weights(), weights(json.loads(Path("out/checkpoint-6/trainer_state.json").read_text())["best_model_checkpoint"])
    )


@pytest.mark.parametrize("metric, mode", [("perplexity", "min"), ("accuracy", "max")])
def test_a_plateau_schedule_knows_it_too(metric, mode):
    made = arguments(metric_for_best_model=metric, lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="epoch")
    supported.set_metric_direction(made)
    assert (made.lr_scheduler_kwargs["mode"], made.greater_is_better) == (mode, mode == "max")


@pytest.mark.parametrize(
    "job, options",
    [
        ("train", {"do_train": False}),
        ("train", {"do_eval": True}),
        ("train", {"do_predict": True}),
        ("train", {"vocab_size": 9, "tokenizer": "byte"}),
        ("train", {"dataset_config_name": "all"}),
        ("train", {"metric_for_best_model": "loss", "validation_file": "valid.txt"}),
        ("train", {"greater_is_better": True, "metric_for_best_model": "loss", "eval_steps": 2}),
        ("pretrain", {"vocab_size": 70, "tokenizer": "saved"}),
        ("finetune", {"lora_rank": 4}),
        ("finetune", {"doc_stride": 4}),
        ("finetune", {"qa_head": "simple"}),
        ("finetune", {"label_separator": ";"}),
        ("finetune", {"prediction_loss_only": True}),
        ("finetune", {"max_eval_samples": 3, "validation_split": 0}),
        ("finetune", {"label_smoothing_factor": 0.1, "task": "multi-label"}),
    ],
    ids=str,
)
def test_a_job_refuses_what_it_would_ignore(job, options):
    saved_with_tokenizer(xl.XLNetLMHeadModel, "saved")
    with pytest.raises(
        ValueError, match="always trains" if "do_train" in options else next(iter(options)).replace("_", "-")
    ):
        run(job, **options)
    assert not list(Path().glob("out/*"))
