"""XLNet's config."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers.models.xlnet import configuration_xlnet as stock

from ..config import RecurrentConfig

POOLING_HEADS = ("XLNetForSequenceClassification", "XLNetForMultipleChoice")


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
        summary_skips_padding: Whether padding is left out of the summary. transformers pools it like any token, so a
            head that it saved may have learned to pool a pad. By default this is false for such a head, else true.
        summary_use_proj: Whether the summary goes through a linear layer.
        summary_activation: The activation after that, or None.
        summary_last_dropout: The dropout rate of the summary.
        start_n_top: How many starts `XLNetForQuestionAnswering` keeps.
        end_n_top: How many ends it keeps for each start.
        soft_answer_start: In training, judge answerability from the expected start state, as the authors' code does
            and as inference must. Otherwise from the state at the true start, as transformers does.
        segment_len: If set, the sequence and token classifiers read a longer input in segments of this length, with
            memory. So does the language model, with `uni`.
        pad_token_id: The id with which `generate` pads.
        bos_token_id: The id from which it starts without a prompt.
        eos_token_id: The id, or ids, at which it stops.
        tie_word_embeddings: Whether the output layer shares the embedding's weights.
    """

    model_type = "xlnet"

    vocab_size: int = 32_000
    d_model: int = 1024
    n_layer: int = 24
    n_head: int = 16
    d_inner: int = 4096
    d_head: int | None = None
    ff_activation: str = "gelu"
    attn_type: str = "bi"
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    dropout: float | int = 0.1
    mem_len: int | None = 512
    reuse_len: int | None = None
    use_mems_eval: bool = True
    use_mems_train: bool = False
    bi_data: bool = False
    clamp_len: int = -1
    same_length: bool = False
    summary_type: str = "last"
    summary_skips_padding: bool | None = None
    summary_use_proj: bool = True
    summary_activation: str | None = "tanh"  # type: ignore[assignment]
    summary_last_dropout: float | int = 0.1
    start_n_top: int = 5
    end_n_top: int = 5
    soft_answer_start: bool = False
    segment_len: int | None = None
    pad_token_id: int | None = 5
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    tie_word_embeddings: bool = True

    def __post_init__(self, **kwargs: object) -> None:
        # Options of the authors' code, which published configs still list with these values.
        if kwargs.get("untie_r") is False:
            raise ValueError("untie_r=False is not supported: each layer of XLNet has its own biases.")
        if kwargs.get("dropatt") not in (None, self.dropout):
            raise ValueError(
                f"XLNet has no separate dropatt: `dropout` ({self.dropout}) is also the rate for attention."
            )
        super(stock.XLNetConfig, self).__post_init__(**kwargs)  # Its own would round `d_head` down.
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
            if any(name in POOLING_HEADS for name in saved.get("architectures") or ()):
                saved.setdefault("summary_skips_padding", True)
        elif "transformers_version" in saved or "architectures" in saved:
            if saved.get("mem_len") == 0:  # transformers keeps everything then.
                saved["mem_len"] = None
            if "quantization_config" in saved:  # Its quantizers do not reach the attention projections.
                saved["quantizes_attention"] = False
        return super().from_dict(saved, **kwargs)

    def validate_architecture(self) -> None:
        self._check_shared_fields()
        self._require_one_of("attn_type", "bi", "uni")
        self._require_one_of("summary_type", "last", "first", "mean", "cls_index", "attn")
