"""Transformer-XL's config."""

from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub.dataclasses import strict

from ..config import RecurrentConfig
from ..remote_code import IS_REMOTE_CODE, is_shipped, save_code

WIKITEXT_CUTOFFS = (20_000, 40_000, 200_000)
REMOTE_MODULE = "modeling_transfo_xl"
REMOTE_CLASSES = {
    "AutoConfig": "TransfoXLConfig",
    "AutoModel": "TransfoXLModel",
    "AutoModelForCausalLM": "TransfoXLLMHeadModel",
    "AutoModelForSequenceClassification": "TransfoXLForSequenceClassification",
    "AutoModelForTokenClassification": "TransfoXLForTokenClassification",
}


@strict
class TransfoXLConfig(RecurrentConfig):
    """The fields of transformers 4, whose defaults are the WikiText-103 model.

    Args:
        vocab_size: The number of tokens.
        cutoffs: The ids at which the adaptive embedding and softmax start a new cluster; `[]` is a plain softmax.
            By default, WikiText-103's as far as they fit the vocabulary, or none if `adaptive` is false.
            With `div_val=1` they may lie past the vocabulary, as in transformers 4. The empty clusters then take a
            share of the probability.
        d_model: The width of the hidden states.
        d_embed: The width of the first cluster's embeddings.
        n_layer: The number of layers.
        n_head: The number of attention heads.
        d_head: The width of a head.
        d_inner: The width inside the feed-forward networks.
        adaptive: Whether there are `cutoffs` by default.
        div_val: Cluster i has the width `d_embed // div_val**i`.
        tie_projs: For each cluster, whether the softmax shares the embedding's projection. By default all but the
            first do, or none if `proj_share_all_but_first` is false.
        proj_share_all_but_first: The default of `tie_projs`.
        tie_word_embeddings: Whether the softmax shares the embedding's tables.
        attn_type: Only 0, the paper's relative attention.
        sample_softmax: Only -1 or 0, for none.
        mem_len: How many past positions each layer remembers. 0 keeps nothing.
        clamp_len: If positive, all greater distances are encoded as this one.
        same_length: Every position sees the same number of keys. It has no effect without a memory.
        untie_r: Each layer has its own content and position biases.
        pre_lnorm: Normalise before each sublayer instead of after it.
        window_follows_memory: With `same_length`, a position sees as many keys as the memory holds, and itself, as in
            the authors' TensorFlow code. Otherwise it sees `mem_len` keys in all.
        zero_init_mems: Without `mems`, attend to `mem_len` zero states, as TensorFlow and transformers 4 do.
            Otherwise start with an empty memory, as the authors' PyTorch code does.
        dropout: The rate for hidden states.
        dropatt: The rate for attention weights.
        outer_dropout: The rate for the embeddings, position encodings and last states, if it is not `dropout`.
        variational_dropout: Each `dropout` draws one mask for all positions of a row (Merity et al., 2017).
        word_dropout: In training, the chance that a word is dropped from the embedding for a whole batch.
        tgt_len: The segment length that the model was trained or is usually evaluated with, if known.
        evaluation: The options that `evaluate` uses by default, where they differ from training: `tgt_len`, `mem_len`,
            `clamp_len`, `same_length`, `reset_documents`, `spelled_out`. `generate` and `score` use the first four.
        segment_len: If set, the model reads a longer input in segments of this length, with memory.
        segment_pooling: Whether a sequence classifier takes the `max` or the `mean` of its segments' logits. By
            default a class gets the first, and a regression the second.
        init: The distribution of new weights: `normal` or `uniform`.
        init_std: The standard deviation of the normal one.
        init_range: The bound of the uniform one.
        proj_init_std: The standard deviation of the embedding's and the softmax's new projections.
        layer_norm_epsilon: What layer normalisation adds to the variance.
        pad_token_id: The id with which `generate` pads, and which pads the classifier's input if that has no mask.
        bos_token_id: The id from which `generate` starts without a prompt.
        eos_token_id: The id, or ids, at which it stops.
    """

    model_type = "transfo-xl"

    vocab_size: int = 267_735
    cutoffs: list[int] | tuple[int, ...] | None = None
    d_model: int = 1024
    d_embed: int = 1024
    n_head: int = 16
    d_head: int = 64
    d_inner: int = 4096
    div_val: int = 4
    pre_lnorm: bool = False
    n_layer: int = 18
    mem_len: int = 1600
    clamp_len: int = 1000
    same_length: bool = True
    proj_share_all_but_first: bool = True
    tie_projs: list[bool] | None = None
    attn_type: int = 0
    sample_softmax: int = -1
    adaptive: bool = True
    dropout: float | int = 0.1
    dropatt: float | int = 0.0
    outer_dropout: float | int | None = None
    variational_dropout: bool = False
    word_dropout: float | int = 0.0
    untie_r: bool = True
    init: str = "normal"
    init_range: float | int = 0.01
    proj_init_std: float | int = 0.01
    init_std: float | int = 0.02
    layer_norm_epsilon: float = 1e-5
    window_follows_memory: bool = False
    zero_init_mems: bool = True
    tgt_len: int | None = None
    evaluation: dict[str, int | bool] | None = None
    segment_len: int | None = None
    segment_pooling: str | None = None
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = 0
    tie_word_embeddings: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        self.vocab_size = kwargs.pop("n_token", self.vocab_size)
        if kwargs.get("ext_len"):  # The authors' option, which all their published models leave at 0.
            raise ValueError(f"ext_len must be 0, not {kwargs['ext_len']}. Use mem_len for a longer context.")
        if kwargs.get("add_cross_attention"):
            raise ValueError("add_cross_attention is not supported: Transformer-XL attends only to its own text.")
        if self.cutoffs is None:
            self.cutoffs = [cutoff for cutoff in WIKITEXT_CUTOFFS if self.adaptive and cutoff < self.vocab_size]
        self.cutoffs = list(self.cutoffs)
        if self.tie_projs is None:
            self.tie_projs = [False] + [self.proj_share_all_but_first] * len(self.cutoffs)
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Read a saved config. `ext_len` and `add_cross_attention` are dropped, since its writer ignored them too.

        Args:
            config_dict: The content of `config.json`.
            **kwargs: Fields to override. They also replace what `evaluation` says about them.
        """
        saved = {name: value for name, value in config_dict.items() if name not in ("ext_len", "add_cross_attention")}
        if saved.get("evaluation"):
            saved["evaluation"] = {name: value for name, value in saved["evaluation"].items() if name not in kwargs}
        return super().from_dict(saved, **kwargs)

    @property
    def clusters(self) -> list[range]:
        """The ids in each cluster."""
        edges = [0, *(min(cutoff, self.vocab_size) for cutoff in self.cutoffs or []), self.vocab_size]
        return [range(start, stop) for start, stop in zip(edges, edges[1:], strict=False)]

    def validate_architecture(self) -> None:
        self._check_shared_fields()
        self._require_positive("d_embed", "div_val")
        self._require_one_of("init", "normal", "uniform")
        if not 0 <= self.word_dropout < 1:
            raise ValueError(f"word_dropout must be at least 0 and below 1, not {self.word_dropout}.")
        if self.attn_type != 0:
            raise ValueError(f"Only attn_type 0, the paper's relative attention, is supported, not {self.attn_type}.")
        if self.sample_softmax > 0:
            raise ValueError("A sampled softmax (sample_softmax > 0) is not supported. Use cutoffs instead.")
        cutoffs = [0, *(self.cutoffs or [])]
        if cutoffs != sorted(set(cutoffs)) or (self.div_val > 1 and cutoffs[-1] > self.vocab_size):
            raise ValueError(f"cutoffs must rise, between 0 and vocab_size {self.vocab_size}, but are {self.cutoffs}.")
        if self.d_embed < self.div_val ** (len(self.clusters) - 1):
            raise ValueError(f"div_val {self.div_val} leaves the last cluster no width out of d_embed {self.d_embed}.")

    def save_pretrained(self, save_directory: str | PathLike[str], *args: object, **options: object) -> None:
        """Save with the code that `trust_remote_code=True` needs where this package is not installed."""
        # Entries for our classes name the files of the folder that this config came from. A subclass's entries stay.
        entries = getattr(self, "auto_map", None) or {}
        entries = {auto: to for auto, to in entries.items() if str(to).split(".")[-1] not in REMOTE_CLASSES.values()}
        if self.model_type == TransfoXLConfig.model_type:
            entry = Path(__file__) if IS_REMOTE_CODE else Path(__file__).with_name("heads.py")
            module = save_code(entry, Path(save_directory), REMOTE_MODULE).stem
            entries = {auto: f"{module}.{name}" for auto, name in REMOTE_CLASSES.items()} | entries
        self.auto_map = entries
        super().save_pretrained(save_directory, *args, **options)

    @classmethod
    def register_for_auto_class(cls, auto_class: str | type = "AutoConfig") -> None:
        if not is_shipped(cls):  # This class always saves its code. A subclass has to ask.
            super().register_for_auto_class(auto_class)
