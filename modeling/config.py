"""What the two configs share."""

from transformers import PreTrainedConfig

from .privacy import PrivatePushes

MAX_POSITIONS = 2**20 - 1
"""Relative positions set no limit. Callers add to this number and pass it to tokenizers, so it must be a usable one.

It lies just below the tokenizers' "no limit", which is how transformers' scripts know to choose a block size.
"""
MAX_ZERO_MEMORY = 2**16
"""A memory that starts as zeros is allocated whole in the first call. The released models use up to 3,800 positions."""
MAX_LAYERS = 2**12
MAX_CONFIG_LABELS = 2**22
"""Each gets a name in `id2label`. The largest data sets of extreme classification have about three million."""


class RecurrentConfig(PrivatePushes, PreTrainedConfig):
    keys_to_ignore_at_inference = ["mems", "cache", "losses"]
    attribute_map = {
        "n_token": "vocab_size",
        "hidden_size": "d_model",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    @property
    def max_position_embeddings(self) -> int:
        return MAX_POSITIONS

    @max_position_embeddings.setter
    def max_position_embeddings(self, value: int) -> None:
        """Code that sets a length on any config has nothing to change here."""

    @PreTrainedConfig.num_labels.setter  # type: ignore[attr-defined, untyped-decorator]
    def num_labels(self, value: int) -> None:
        if value > MAX_CONFIG_LABELS:
            raise ValueError(f"num_labels is {value:,}, and the limit is {MAX_CONFIG_LABELS:,}.")
        PreTrainedConfig.num_labels.fset(self, value)  # type: ignore[attr-defined]

    @PreTrainedConfig.output_attentions.setter  # type: ignore[attr-defined, untyped-decorator]
    def output_attentions(self, value: bool) -> None:
        self._output_attentions = value

    def validate_output_attentions(self) -> None:
        """It goes with any `attn_implementation`: a call that returns the weights uses naive attention."""

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")

    def _require_at_most(self, name: str, limit: int) -> None:
        if (getattr(self, name) or 0) > limit:
            raise ValueError(f"{name} is {getattr(self, name):,}, and the limit is {limit:,}.")

    def _require_one_of(self, name: str, *choices: object) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"{name} must be one of {list(choices)}, not {getattr(self, name)!r}.")

    def _check_shared_fields(self) -> None:
        self._require_positive("vocab_size", "d_model", "n_layer", "n_head", "d_head", "d_inner")
        self._require_at_most("n_layer", MAX_LAYERS)
        check_mem_len(self, self.mem_len or 0)
        if self.d_model % 2:
            raise ValueError(f"d_model must be even, half for sines and half for cosines, not {self.d_model}.")
        if self.segment_len is not None and self.segment_len < 3:
            raise ValueError(f"segment_len must be at least 3, not {self.segment_len}.")
        self._require_one_of("segment_pooling", None, "max", "mean")
        if self.mem_len is not None and self.mem_len < 0:
            raise ValueError(f"mem_len must not be negative, but is {self.mem_len}.")


def check_mem_len(config: PreTrainedConfig, mem_len: int) -> int:
    """The limit is the same for the config's `mem_len` and for that of one call."""
    limit = MAX_ZERO_MEMORY if getattr(config, "zero_init_mems", False) else MAX_POSITIONS
    if mem_len > limit:
        raise ValueError(f"mem_len is {mem_len:,}, and the limit is {limit:,}.")
    return mem_len
