"""The record of how a task head was trained: the config's `summary_skips_padding` and `uses_segment_ids`.

Plain transformers pools padding, and from version 5 on its tokenizer gives no segment ids. A head only gives its right
answers to inputs like those of its training. Besides True and False, a field has one of the two values below.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from ..checks import HostCopy, refuse_if
from ..long_rows import Rows
from ..padding import last_token
from ..plain_guard import WITHOUT_HEAD
from .config import XLNetConfig
from .pretrained import XLNetPreTrainedModel

Record = Mapping[str, bool | str]
NEW = "new"
"""The head is untrained. It acts as True, and becomes that when the head is trained or saved."""
UNKNOWN = "unknown"
"""The weights came without a record. A call whose answer would depend on it is refused."""
UNTRAINED: Record = {"summary_skips_padding": NEW, "uses_segment_ids": NEW}
PLAIN_TRANSFORMERS: Record = {"summary_skips_padding": False, "uses_segment_ids": UNKNOWN}
"""Version 4's tokenizer gave segment ids, and version 5's gives them on request."""
NO_RECORD: Record = {"summary_skips_padding": UNKNOWN, "uses_segment_ids": True}
"""These may be our own weights, which keep their answers for left-padded input."""
CLS_SEGMENT = 2
WHERE_TO_LOOK = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
HOW_TO_SET = "Pass it to from_pretrained, put it into config.json, or set it on model.config after loading the weights."


def record_of_saved_head(config: XLNetConfig) -> Record:
    """For trained weights that come with `config`. Our releases write a record, so transformers saved one without."""
    if not set(config.architectures or ()) - WITHOUT_HEAD:  # The config belongs to other weights.
        return NO_RECORD
    is_version_4 = int((config.transformers_version or "4").partition(".")[0]) < 5
    defaults = {**PLAIN_TRANSFORMERS, "uses_segment_ids": True} if is_version_4 else PLAIN_TRANSFORMERS
    stated = {name: getattr(config, name, None) for name in defaults}
    return {name: defaults[name] if value is None or value == NEW else value for name, value in stated.items()}


class XLNetTaskHead(XLNetPreTrainedModel):
    """A model with a task head, which keeps its record through loading, training and saving."""

    transformer: Any

    def post_init(self) -> None:
        super().post_init()
        if not self.transformer.mask_emb.is_meta:  # A model without values is about to get saved ones.
            take_record(self, UNTRAINED)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        """Load as usual, and note how the head was trained.

        Args:
            pretrained_model_name_or_path: A folder or Hub id.
        """
        path = pretrained_model_name_or_path
        load: Any = super().from_pretrained
        model, report = load(path, *args, **options | {"output_loading_info": True})
        drawn = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        head = {name for name, _ in model.named_parameters() if not name.startswith(f"{cls.base_model_prefix}.")}
        record = UNTRAINED if head <= drawn else record_of_saved_head(model.config)
        if record["uses_segment_ids"] == UNKNOWN and _tokenizer_gives_segment_ids(path, options):
            record = {**record, "uses_segment_ids": True}
        take_record(model, record)
        return (model, report) if options.get("output_loading_info") else model

    def save_pretrained(self, *args: Any, **options: Any) -> Any:
        """Save as usual, with the record."""
        take_record(self, record_of(self))
        return super().save_pretrained(*args, **options)


def record_of(head: XLNetTaskHead) -> dict[str, bool | str]:
    """The fields that this kind of head has, as they are stored with its weights."""
    names = ["summary_skips_padding"] * hasattr(head, "sequence_summary") + ["uses_segment_ids"]
    values = {name: getattr(head.config, name, None) for name in names}
    return {
        name: NO_RECORD[name] if value is None else True if value == NEW else value for name, value in values.items()
    }


def take_record(head: XLNetTaskHead, record: Record, replace: bool = False) -> None:
    """Fill in the fields that are not stated yet. With `replace`, a True or False also replaces a stated one."""
    for name in record_of(head):
        if getattr(head.config, name, None) in (None, NEW) or (replace and isinstance(record[name], bool)):
            setattr(head.config, name, record[name])


def with_trained_segment_ids(head: XLNetTaskHead, rows: Rows) -> Rows:
    """`rows`, without `token_type_ids` if the head was trained so. Each head calls this once in `forward`."""
    if head.training and torch.is_grad_enabled():  # From now on, the record is that of the head's own training.
        take_record(head, record_of(head))
    uses, token_type_ids = getattr(head.config, "uses_segment_ids", None), rows.token_type_ids
    if uses == UNKNOWN and token_type_ids is not None and token_type_ids.shape == rows.tokens(head.config).shape[:2]:
        # Only ids from our tokenizer are in doubt. A program that makes its own gave them to transformers too.
        is_token = torch.ones_like(token_type_ids) if (mask := rows.is_token(head.config)) is None else mask
        at_the_end = token_type_ids.gather(1, last_token(is_token).to(token_type_ids.device)[:, None])
        refuse_if(
            HostCopy((at_the_end == CLS_SEGMENT).all()),
            "This head was trained under plain transformers, and may never have seen the token_type_ids that the "
            "tokenizer gives. Say uses_segment_ids=False if it was trained under transformers 5, whose tokenizer "
            f"leaves them out, and True if it got them, as under transformers 4. {HOW_TO_SET}",
        )
    return rows._replace(token_type_ids=None) if uses is False else rows


def pooled_tokens(head: XLNetTaskHead, attention_mask: Tensor | None) -> Tensor | None:
    """[B, T] the positions among which the summary chooses, or None for all."""
    skips = getattr(head.config, "summary_skips_padding", None)
    if attention_mask is not None and skips in (None, UNKNOWN):
        columns = {"last": slice(-1, None), "cls_index": slice(-1, None), "first": slice(1)}
        refuse_if(
            HostCopy(~attention_mask[:, columns.get(head.config.summary_type, slice(None))].all()),
            "These weights came without a record of how they pool, and with this padding the answer depends on it. "
            "Say summary_skips_padding=False if they were trained under plain transformers, which pools padding "
            f"too, and True if they were trained with transformers-xl. {HOW_TO_SET}",
        )
    return None if skips is False else attention_mask


def _tokenizer_gives_segment_ids(path: str | Path | None, options: Mapping[str, Any]) -> bool:
    """Whether the tokenizer that was saved with a model gives them in transformers 5 too."""
    where = {name: options[name] for name in WHERE_TO_LOOK if name in options}
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    file = path and cached_file(path, "tokenizer_config.json", **where, **quiet)
    return bool(file) and "token_type_ids" in json.loads(Path(str(file)).read_bytes()).get("model_input_names", ())


def keep_record_in_state_dict(head: nn.Module) -> None:
    """Many programs save nothing else. An extra key would not load in transformers, so it goes into the metadata."""
    head.register_state_dict_post_hook(_write_record)
    head.register_load_state_dict_pre_hook(_read_record)


def _write_record(head: Any, state_dict: object, prefix: str, metadata: dict[str, object]) -> None:
    metadata.update(record_of(head))


def _read_record(head: Any, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *_: object) -> None:
    if f"{prefix}logits_proj.weight" not in state_dict:
        return
    # safetensors and most ways of renaming keys drop the metadata. Renaming in place leaves that of the old names.
    paths = getattr(state_dict, "_metadata", None)
    has_metadata = "version" in metadata and (paths is None or f"{prefix}logits_proj" in paths)
    if "summary_skips_padding" in metadata or any(".rel_attn.q." in key for key in state_dict):
        # Format 3 noted only the pooling. Formats 1 and 2 noted nothing, but only they have linear projections.
        take_record(head, {name: metadata.get(name, True) for name in UNTRAINED}, replace=True)
    elif has_metadata:
        take_record(head, PLAIN_TRANSFORMERS, replace=True)
    else:
        take_record(head, record_of_saved_head(head.config))
