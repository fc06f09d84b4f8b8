"""Command-line options, made from the signatures of the functions that the commands call."""

import argparse
import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from types import UnionType
from typing import Any, NoReturn

from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from ..runs.presets import PRESETS
from ..tasks.catalogue import TASKS

HELP = {
    "model": "a model folder or Hub id",
    "preset": "start from scratch: " + ", ".join(PRESETS),
    "task": ", ".join(TASKS),
    "tokenizer": "a saved tokenizer, or word, char or byte to build one for Transformer-XL",
    "output_dir": "where to write",
    "output_file": "write to this .csv, .tsv, .json or .jsonl file instead of standard output",
    "train_file": "the training data",
    "validation_file": "held-out data, scored after training",
    "test_file": "data to predict after training",
    "file": "the input file",
    "data_dir": "the benchmark in its original layout; without it, data comes from the Hub",
    "dataset_name": "a Hub data set, in place of the files",
    "dataset_config_name": "its configuration",
    "split": "train, validation or test",
    "text_column": "the column or field with the text",
    "text_pair_column": "the column with a second text",
    "label_column": "the column with the label",
    "vocab_size": "the largest size of a new vocabulary",
    "tgt_len": "tokens in a segment",
    "mem_len": "positions in the memory",
    "eval_mem_len": "positions in the memory during evaluation",
    "clamp_len": "encode greater distances as this one; -1 for no limit",
    "same_length": "every position sees equally many keys",
    "seq_len": "tokens in an example",
    "reuse_len": "tokens of a segment that enter the memory",
    "perm_size": "shuffle the order within blocks of this size",
    "num_predict": "targets in an example",
    "mask_alpha": "a span of n targets lies in n * alpha / beta tokens of context",
    "mask_beta": "see --mask-alpha",
    "bi_data": "half of each batch is reversed text",
    "config_overrides": "changes to the config, as in n_layer=4,cutoffs=[1000,4000]",
    "overwrite_output_dir": "replace an earlier run in the output folder",
    "overwrite": "replace what is there",
    "batch_size": "rows at a time",
    "dynamic": "learn from each segment after scoring it",
    "dynamic_learning_rate": "how fast to learn",
    "dynamic_decay": "how fast to return to the original weights",
    "max_length": "tokens in an input, a window or a segment",
    "doc_stride": "tokens that neighbouring windows of a passage share",
    "long_documents": "read whole texts, in segments of --max-length, with memory",
    "qa_head": "beam (the authors') or simple",
    "layer_decay": "each layer learns at this times the rate of the one above",
    "max_train_samples": "use only the first N",
    "max_eval_samples": "use only the first N",
    "prompt": "the text to continue",
    "max_new_tokens": "how many tokens to add",
    "do_sample": "draw each token instead of taking the likeliest; on unless there are beams",
    "temperature": "below 1 sharpens the draws, and 0 takes the likeliest token",
    "top_k": "keep only this many of the likeliest",
    "top_p": "draw from the likeliest tokens that make up this much probability",
    "num_beams": "the width of the beam search",
    "repetition_penalty": "above 1 discourages tokens that have already occurred",
    "seed": "the seed of the random draws",
    "text": "the text to read",
    "text_pair": "a second text",
    "layer": "the layer to draw, from 0",
    "head": "the head to draw, from 0; by default their mean",
    "warm_up": "text to read before the prompt, which helps XLNet with a short one",
    "stop_at_eos": "stop at the end-of-sequence token",
    "stream": "show the text on standard error as it comes",
    "vocab": "cache.pkl, cache.pt, vocab.pkl or spiece.model, if it is not beside the checkpoint",
    "lower_case": "the model is uncased",
    "labels": "the class names in order, with commas or spaces between them",
    "keep_accents": "the model's vocabulary has accents",
    "start_n_top": "the beam width for an answer's start",
    "end_n_top": "the beam width for its end",
    "source": "a folder, a checkpoint prefix, one of its files, or a zip",
    "dest": "the model folder to write",
    "summary_type": "last, first or mean",
    "ff_activation": "gelu or relu",
    "attn_type": "bi or uni",
    "order": "a factorization order, as positions from 0",
    "push_to_hub": "push the result to the Hub",
    "hub_model_id": "the repository; by default the folder's name",
    "hub_token": "a Hub token, in place of the saved login",
    "hub_private_repo": "make a new repository private",
    "folder": "a model folder",
    "private": "make a new repository private",
    "token": "a Hub token, in place of the saved login",
    "revision": "the branch to push to",
    "repo_id": "the repository; by default the folder's name",
}
SPELLINGS = {
    "max_length": ["--max-seq-length"],
    "model": ["--model-name-or-path"],
    "task": ["--task-name"],
    "lower_case": ["--uncased", "--do-lower-case"],
    "labels": ["--label-names"],
    "vocab": ["--vocab-file"],
}
"""The names that Hugging Face's scripts and the authors' use."""
TRUTH_WORDS = ("true", "false", "yes", "no", "1", "0")


class UsageError(ValueError):
    """The command line itself is wrong."""


class Parser(HfArgumentParser):
    """Reports only the options that were given, so that functions and recipes keep their own defaults."""

    def __init__(self, functions: Sequence[Callable[..., Any]], positional: Sequence[str], **settings: Any) -> None:
        parameters = [
            p for function in functions for p in inspect.signature(function, eval_str=True).parameters.values()
        ]
        takes_trainer_flags = any(p.kind is p.VAR_KEYWORD for p in parameters)
        super().__init__(
            [], conflict_handler="resolve", allow_abbrev=False, formatter_class=argparse.HelpFormatter, **settings
        )
        self.add_argument("--json", action="store_true", help="print the result as one JSON object")
        self.documented = {name: text for function in functions for name, text in _argument_docs(function).items()}
        named = {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD}
        for parameter in named.values():
            self._add_parameter(parameter, parameter.name in positional, len(functions) == 1)
        if takes_trainer_flags:
            self._add_trainer_flags(named)
        for action in self._actions:
            action.default = argparse.SUPPRESS

    def _add_parameter(self, parameter: inspect.Parameter, positional: bool, may_require: bool) -> None:
        annotation = parameter.annotation
        is_union = typing.get_origin(annotation) in (UnionType, typing.Union)
        kinds = typing.get_args(annotation) if is_union else [annotation]
        kinds = sorted(kinds, key=lambda kind: typing.get_origin(kind) not in (list, Sequence))
        kind, required = typing.get_origin(kinds[0]) or kinds[0], parameter.default is parameter.empty
        has_default = not required and parameter.default not in (None, "") and parameter.default is not False
        described = (self.documented.get(parameter.name) or HELP[parameter.name]).replace("%", "%%")
        settings: dict[str, Any] = {"help": described + f" (default: {parameter.default})" * has_default}
        if positional:
            self.add_argument(parameter.name, nargs=None if required else "?", **settings)
            return
        if kind is bool:
            settings |= {"type": string_to_bool, "nargs": "?", "const": True, "metavar": "BOOL"}
        elif kind in (list, Sequence):
            settings |= {"nargs": "+", "action": "extend", "type": int if typing.get_args(kinds[0])[0] is int else str}
        else:
            settings["type"] = _overrides if kind is Mapping else kind
        flags = ["--" + parameter.name.replace("_", "-"), *SPELLINGS.get(parameter.name, [])]
        self.add_argument(*flags, dest=parameter.name, required=required and may_require, **settings)

    def _add_trainer_flags(self, own: Mapping[str, Any]) -> None:
        group, hints = self.add_argument_group("Trainer's options"), typing.get_type_hints(TrainingArguments)
        for field in map(copy, dataclasses.fields(TrainingArguments)):
            if field.init and field.name not in own:
                field.type = hints[field.name]
                self._parse_dataclass_field(group, field)  # type: ignore[arg-type]
        resume = "a checkpoint; without a value, the last whole one in the output folder"
        group.add_argument("--resume-from-checkpoint", nargs="?", const="last", help=resume)

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """`_` and `-` are the same in a flag. A switch takes true or false, or no value, and `--no-` turns it off."""
        switches = {flag for flag, action in self._option_string_actions.items() if action.type is string_to_bool}
        spelled = []
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if flag := re.match(r"--[\w-]+(?==|$)", word):
                word = flag[0].replace("_", "-") + word[flag.end() :]
            if word.replace("--no-", "--", 1) in switches and word not in switches:
                word = word.replace("--no-", "--", 1) + "=false"
            elif word in switches and following.lower() not in TRUTH_WORDS:
                word += "=true"
            spelled.append(word)
        return vars(self.parse_args(spelled))

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _argument_docs(function: Callable[..., Any]) -> dict[str, str]:
    """Each entry under `Args:` in a docstring."""
    section = (inspect.getdoc(function) or "").partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w+(?:, \w+)*): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for names, text in entries for name in names.split(", ")}


def _overrides(text: str) -> dict[str, Any]:
    """Read `a=1,b=[2,3],c=relu`, or a JSON object."""
    if text.lstrip().startswith("{"):
        return dict(json.loads(text))
    pairs = [pair.partition("=") for pair in re.split(r",(?![^\[]*\])", text)]
    if not all(equals for _, equals, _ in pairs):
        raise argparse.ArgumentTypeError(f"expected name=value pairs with commas between them, not {text!r}")
    return {name.strip(): _value(value.strip()) for name, _, value in pairs}


def _value(text: str) -> Any:
    try:
        return json.loads({"none": "null"}.get(text.lower(), text.lower()))
    except ValueError:
        return text
