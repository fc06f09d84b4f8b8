"""Model cards with the Hub's metadata and a snippet that runs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import EvalResult, HfApi, ModelCard, ModelCardData
from transformers import PreTrainedConfig, PreTrainedModel

from ..files.display import one_line
from ..modeling.plain_guard import what_stock_lacks
from ..modeling.privacy import open_repository
from ..quantization.int8_format import is_int8

CARD = "README.md"
FAMILIES = {"xlnet": ("XLNet", "1906.08237"), "transfo-xl": ("Transformer-XL", "1901.02860")}
_TEXT = 'inputs = tokenizer("The mill stands on the river.", truncation=True, return_tensors="pt")'
_WORDS = (
    'words = ["The", "mill", "stands", "on", "the", "river", "."]\n'
    'inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")\n'
    "classes = model(**inputs).logits[0].argmax(-1).tolist()\n"
    "print([model.config.id2label[classes[inputs.word_to_tokens(word).start]] for word in range(len(words))])"
)
_CHOICES = 'inputs = tokenizer(["Water is"] * 2, ["wet", "dry"], padding=True, truncation=True, return_tensors="pt")'


class Head(NamedTuple):
    pipeline_tag: str
    auto_class: str
    usage: str
    """The end of the snippet."""


HEADS = {  # By the part of a class's name that tells its head.
    "LMHead": Head(
        "text-generation",
        "AutoModelForCausalLM",
        'inputs = tokenizer("the", add_special_tokens=False, return_tensors="pt")\n'
        "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20, do_sample=True)[0]))",
    ),
    "SequenceClassification": Head(
        "text-classification",
        "AutoModelForSequenceClassification",
        f"{_TEXT}\nprint(model(**inputs).logits, model.config.id2label)",
    ),
    "TokenClassification": Head("token-classification", "AutoModelForTokenClassification", _WORDS),
    "MultipleChoice": Head(
        "multiple-choice",
        "AutoModelForMultipleChoice",
        f"{_CHOICES}\nprint(model(**{{name: rows[None] for name, rows in inputs.items()}}).logits)",
    ),
    "QuestionAnswering": Head(
        "question-answering",
        "AutoModelForQuestionAnswering",
        "# Importing transformers_xl registers this pipeline, and the model's own head.\n"
        'answer = pipeline("question-answering", model=model, tokenizer=tokenizer)\n'
        'print(answer(question="Where is the mill?", context="The mill stands on the river."))',
    ),
}
BODY = Head("feature-extraction", "AutoModel", 'print(model(model.dummy_inputs["input_ids"]).last_hidden_state.shape)')
_FROM_IDS = 'print(model.generate(model.dummy_inputs["input_ids"][:1, :1] * 0, max_new_tokens=20, do_sample=True))'
_HUB_ID = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
_MODEL_ID_LINE = re.compile(r"^model_id = .*$", re.MULTILINE)


def model_card(
    config: PreTrainedConfig,
    model_id: str,
    origin: str = "",
    *,
    base_model: str | None = None,
    dataset: str | None = None,
    dataset_name: str | None = None,
    results: Mapping[str, object] | None = None,
    settings: Mapping[str, object] | None = None,
    has_tokenizer: bool = True,
    keeps_accents: bool = False,
) -> ModelCard:
    """A card for a saved model. `base_model` and `dataset` go into the metadata only if they are Hub ids."""
    architecture = (config.architectures or [""])[0]
    head = next((head for part, head in HEADS.items() if part in architecture), BODY)
    family, paper = FAMILIES.get(config.model_type, (config.model_type, None))
    name = one_line(Path(model_id).resolve().name)
    numbers = {key: value for key, value in (results or {}).items() if isinstance(value, (int, float))}
    dataset_name = dataset_name or dataset or "custom"
    dataset_name = dataset_name if is_hub_id(dataset_name) else one_line(Path(dataset_name).absolute().name)
    dataset = dataset if dataset and is_hub_id(dataset) else None
    positive = {key: value for key, value in (results or {}).items() if key == "positive_class"}
    shown = {"average_precision": f"average_precision of {one_line(*positive.values())}"} if positive else {}
    measured = [
        EvalResult(head.pipeline_tag, dataset or "custom", dataset_name, metric, value, metric_name=shown.get(metric))
        for metric, value in numbers.items()
    ]
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag=head.pipeline_tag,
        tags=[config.model_type, *([f"arxiv:{paper}"] if paper else [])],
        base_model=base_model if base_model and is_hub_id(base_model) else None,
        datasets=[dataset] if dataset else None,
        model_name=name if measured else None,
        eval_results=measured or None,
    )
    sections = [
        f"# {as_text(name)}",
        f"{as_text(family)} for {head.pipeline_tag.replace('-', ' ')}. {as_text(origin)}".strip(),
    ]
    lacking = _what_needs_the_package(config, keeps_accents)
    sections += ["## Use", f"```python\n{_snippet(config, head, model_id, has_tokenizer, bool(lacking))}\n```"]
    if lacking:
        sections += [f"Keep the import. Plain transformers refuses this model, which needs {' and '.join(lacking)}."]
    if numbers:
        sections += [f"## Results on {as_text(dataset_name)}", _table(("Metric", "Value"), numbers | positive)]
    if settings:
        sections += ["## Settings", _table(("Setting", "Value"), settings)]
    return ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n")


def tokenizer_details(tokenizer: object) -> dict[str, Any]:
    """What `model_card` needs to know about a tokenizer, which may be None."""
    return {"has_tokenizer": tokenizer is not None, "keeps_accents": bool(getattr(tokenizer, "keep_accents", False))}


def push_card_if_missing(model: PreTrainedModel, repo_id: str, options: dict[str, Any]) -> None:
    """Give a repository without a card one that says how to load the model. `options` are `push_to_hub`'s."""
    api = HfApi(token=options.get("token"))
    repo_id, _ = open_repository(repo_id, options.get("private"), options.get("token"))
    if not (options.get("create_pr") or options.get("revision") or api.file_exists(repo_id, CARD)):
        model.config.architectures = [type(model).__name__]
        card = model_card(model.config, repo_id, base_model=model.name_or_path)
        api.upload_file(path_or_fileobj=str(card).encode(), path_in_repo=CARD, repo_id=repo_id)


def is_hub_id(name: str) -> bool:
    """Whether a name may be shown to others: it has the form of a Hub id, and is no folder on this machine."""
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def is_our_card(content: bytes) -> bool:
    """Whether this is a card from `model_card`, perhaps edited, and not some other README."""
    text = content.decode("utf-8", "replace")
    return text.startswith("---") and "library_name: transformers" in text and bool(_MODEL_ID_LINE.search(text))


def cards_in(folder: Path) -> list[Path]:
    """Our cards in a folder, oldest first. Beside a README of the user's, a card has a name like `README.1.md`."""
    named = [path for path in folder.glob("README*.md") if re.fullmatch(r"README(\.\d+)?\.md", path.name)]
    return sorted((path for path in named if is_our_card(path.read_bytes())), key=lambda path: path.stat().st_mtime)


def renamed(card_text: str, model_id: str) -> str:
    """Point a card's snippet at another folder or repository."""
    return _MODEL_ID_LINE.sub(lambda _: _model_id_line(model_id), card_text)


def as_text(value: object) -> str:
    """Keep a user's text from being read as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>&|#~!$]|:(?=//)", lambda mark: f"&#{ord(mark[0])};", one_line(value))


def _model_id_line(model_id: str) -> str:
    return "model_id = " + repr(model_id).replace("`", r"\x60")


def _what_needs_the_package(config: PreTrainedConfig, keeps_accents: bool) -> list[str]:
    if is_int8(config):
        return ["its int8 layers"]
    if config.model_type != "xlnet":
        return []
    return what_stock_lacks(config.to_dict()) + (["a tokenizer that keeps accents"] if keeps_accents else [])


def _snippet(config: PreTrainedConfig, head: Head, model_id: str, has_tokenizer: bool, needs_package: bool) -> str:
    loaded, usage = {"model": head.auto_class, "tokenizer": "AutoTokenizer"}, head.usage
    if not has_tokenizer:
        del loaded["tokenizer"]
        usage = "# This model has no tokenizer, so it takes token ids.\n"
        usage += _FROM_IDS if head is HEADS["LMHead"] else "print(model.config)"
    names = list(loaded.values())
    if "pipeline(" in usage:
        names, needs_package = [*names, "pipeline"], True
    remote = ", trust_remote_code=True" if config.model_type == "transfo-xl" and not needs_package else ""
    lines = ["import transformers_xl"] if needs_package else []
    lines += [f"from transformers import {', '.join(names)}", "", _model_id_line(model_id)]
    lines += [f"{name} = {auto_class}.from_pretrained(model_id{remote})" for name, auto_class in loaded.items()]
    return "\n".join([*lines, usage])


def _table(header: Sequence[str], rows: Mapping[str, object]) -> str:
    def cell(value: object) -> str:
        return f"{value:.5g}" if isinstance(value, float) else as_text(value)

    lines = [header, ("---", "---"), *((cell(key), cell(value)) for key, value in rows.items())]
    return "\n".join(f"| {left} | {right} |" for left, right in lines)
