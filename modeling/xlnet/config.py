"""XLNet's config."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers.models.xlnet import configuration_xlnet as stock

from ..config import RecurrentConfig
from ..plain_guard import WITHOUT_HEAD, WITHOUT_POOLING, guarded, unguarded, what_stock_lacks


@strict
class XLNetConfig(RecurrentConfig, stock.XLNetConfig):
    """The fields of transformers' XLNet.

    The defaults are those of [xlnet/xlnet-large-cased](https://huggingface.co/xlnet/xlnet-large-cased). transformers
    reads that link for its own classes' docstrings, and prints errors without it.

    Args:
        vocab_size: The number of tokens.
        d_model: The width of the hidden states.
        n_layer: The number of layers.
        n_head: The number of attention heads.
        d_inner: The width inside the feed-forward networks.
        d_head: The width of a head, which is free. By default `d_model // n_head`.
        ff_activation: `gelu` is the exact formula. The authors' TensorFlow code has the tanh one.
        attn_type: `bi` for XLNet, `uni` for left-to-right attention.
        initializer_range: The standard deviation of new weights.
        layer_norm_eps: What layer normalisation adds to the variance.
        dropout: The rate for hidden states and attention weights.
        mem_len: How many past positions each layer remembers. None keeps all, and 0 keeps nothing.
        reuse_len: If set, only this many positions from the start of each segment enter the memory.
        use_mems_eval: Whether a call in evaluation mode returns `mems` by default.
        use_mems_train: The same in training mode.
        bi_data: The second half of each batch is reversed text.
        clamp_len: If positive, all greater distances are encoded as this one.
        same_length: With `uni`, each position sees as many keys as the memory holds, and itself.
        summary_type: Which real token stands for the sequence: `last`, `first` or `cls_index` (the last), or their
            `mean`, or attention over them (`attn`).
        summary_skips_padding: Whether the head was trained to leave padding out of the summary, as a new one is.
            transformers pools it like any token. Loading sets this, to `unknown` if the weights have no record.
        uses_segment_ids: Whether the head was trained with the tokenizer's `token_type_ids`. If not, it ignores them.
            Loading sets this in the same way.
        summary_use_proj: Whether the summary goes through a linear layer.
        summary_activation: The activation after that, or None.
        summary_last_dropout: The dropout rate of the summary.
        start_n_top: How many starts `XLNetForQuestionAnswering` keeps.
        end_n_top: How many ends it keeps for each start.
        soft_answer_start: In training, judge answerability from the expected start state, as the authors' code does
            and as inference must. Otherwise from the state at the true start, as transformers does.
        segment_len: If set, the base model and the sequence and token classifiers read a longer input in segments of
            this length, with memory. So does the language model, with `uni`.
        segment_pooling: Whether a sequence classifier takes the `max` or the `mean` of its segments' logits. By
            default a class gets the first, and a regression the second.
        repeated_tokens: How many of a text's first and last tokens are in each of its segments. By default [0, 2],
            for `<sep>` `<cls>`. BERT's layout needs [1, 1].
        pad_token_id: The id with which `generate` pads.
        bos_token_id: The id from which it starts without a prompt.
        eos_token_id: The id, or ids, at which it stops.
        tie_word_embeddings: Whether the output layer shares the embedding's weights.
    """

    model_type = "xlnet"

    # The other fields are inherited.
    summary_skips_padding: bool | str | None = None
    uses_segment_ids: bool | str | None = None
    summary_activation: str | None = "tanh"  # type: ignore[assignment]
    soft_answer_start: bool = False
    segment_len: int | None = None
    segment_pooling: str | None = None
    repeated_tokens: list[int] | None = None

    def __post_init__(self, **kwargs: object) -> None:
        # Options of the authors' code, which published configs still list with these values.
        if kwargs.get("untie_r") is False:
            raise ValueError("untie_r=False is not supported: each layer of XLNet has its own biases.")
        if kwargs.get("dropatt") not in (None, self.dropout):
            raise ValueError(
                f"XLNet has no separate dropatt: `dropout` ({self.dropout}) is also the rate for attention."
            )
        super(stock.XLNetConfig, self).__post_init__(**kwargs)  # Its own would round `d_head` down.
        self.ff_activation = unguarded(self.ff_activation)
        self._require_positive("n_head")
        if self.d_head is None:
            if self.d_model % self.n_head:
                raise ValueError(f"d_model {self.d_model} is not a multiple of n_head {self.n_head}, so set d_head.")
            self.d_head = self.d_model // self.n_head

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Read a saved config, so that it means what it meant to the program that saved it.

        Args:
            config_dict: The content of `config.json`.
            **kwargs: Fields to override.
        """
        saved = {name: value for name, value in config_dict.items() if name != "dropatt"}  # Nothing ever read it.
        if saved.get("untie_r") is False:  # The saved weights have biases for each layer all the same.
            del saved["untie_r"]
        if "soft_answer_start" in saved:  # Every release of ours writes this field.
            for name, without in (("summary_skips_padding", WITHOUT_POOLING), ("uses_segment_ids", WITHOUT_HEAD)):
                if set(saved.get("architectures") or ()) - without:  # Formats 1 to 3 had only part of the record.
                    saved.setdefault(name, True)
        elif "transformers_version" in saved or "architectures" in saved:
            if saved.get("mem_len") == 0:  # transformers keeps everything then.
                saved["mem_len"] = None
            if "quantization_config" in saved:  # Its quantizers do not reach the attention projections.
                saved["quantizes_attention"] = False
        return super().from_dict(saved, **kwargs)

    def to_json_file(self, json_file_path: str | PathLike[str], use_diff: bool = True) -> None:
        """Write the config, so that plain transformers refuses it if it would give other answers.

        Args:
            json_file_path: The file.
            use_diff: Leave out the defaults that all configs share.
        """
        path, fields = Path(json_file_path), json.loads(self.to_json_string(use_diff))
        tokenizer = path.with_name("tokenizer_config.json")
        side = json.loads(tokenizer.read_bytes()).get("padding_side", "left") if tokenizer.is_file() else "left"
        if lacking := what_stock_lacks(fields, side):
            fields["ff_activation"] = guarded(self.ff_activation, " and ".join(lacking))
        path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    def validate_architecture(self) -> None:
        self._check_shared_fields()
        self._require_one_of("attn_type", "bi", "uni")
        self._require_one_of("summary_type", "last", "first", "mean", "cls_index", "attn")
        if (counts := self.repeated_tokens) is not None and (len(counts) != 2 or min(counts) < 0 or not any(counts)):
            raise ValueError(f"repeated_tokens must be two counts that are not both 0, such as [0, 2], not {counts}.")
        for name in ("summary_skips_padding", "uses_segment_ids"):
            self._require_one_of(name, True, False, None, "new", "unknown")
