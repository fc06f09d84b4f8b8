"""What both tokenizers share. Their overrides of transformers' private methods are here, each with its reason."""

import json
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer
from transformers import BatchEncoding, PreTrainedConfig
from transformers.tokenization_utils_base import TruncationStrategy
from transformers.tokenization_utils_tokenizers import TokenizersBackend
from transformers.utils.generic import PaddingStrategy

from ..modeling.privacy import PrivatePushes
from .batch_encoder import BatchEncoder
from .damaged_files import TOKENIZER_CHECKS, naming_damaged_files

NO_LENGTH_LIMIT = 2**20
"""The `model_max_length` that stands for "no limit". transformers' 1e30 overflows wherever a caller passes it on."""
HANDLED_OPTIONS = frozenset({"add_eos", "add_double_eos", "pad_to_max_length"})
"""Options of transformers 4 that are translated or refused here."""
_WHERE_FILES_ARE = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_ENCODING = threading.RLock()
"""Each call stores its truncation and padding in the backend, where another thread's call would replace them."""


class RecurrentTokenizer(PrivatePushes, TokenizersBackend):
    """The tokenizer of a model without a length limit.

    It reads every spelling of "no limit" (-1, 1e30, its own and the config's) as such: nothing is cut or padded to it.
    """

    _tokenizer: Tokenizer
    encoder_class = BatchEncoder

    def __init__(self, **kwargs: object) -> None:
        TokenizersBackend.__init__(self, **kwargs)  # For XLNet, the next in line would build another backend.
        if _is_unlimited(self.model_max_length):
            self.model_max_length = self.init_kwargs["model_max_length"] = NO_LENGTH_LIMIT

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load as usual. If a file is damaged, the error names it.

        Args:
            pretrained_model_name_or_path: A folder or Hub id.
        """
        with naming_damaged_files(pretrained_model_name_or_path, TOKENIZER_CHECKS):
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    def encode_plus(self, text: str | Sequence[str], *args: object, **kwargs: object) -> BatchEncoding:
        """transformers 4's name for calling the tokenizer on one text or pair.

        Args:
            text: A text, or its words with `is_split_into_words=True`. The other arguments are those of a call.
        """
        if not isinstance(text, str) and not kwargs.get("is_split_into_words"):
            raise ValueError("encode_plus takes a text, or its words with is_split_into_words=True.")
        return self(text, *args[:1], **_with_version_4_options(args[1:], kwargs))

    def batch_encode_plus(
        self, batch_text_or_text_pairs: Sequence[object], *args: object, **kwargs: object
    ) -> BatchEncoding:
        """transformers 4's name for calling the tokenizer on a batch.

        Args:
            batch_text_or_text_pairs: Texts, or pairs of texts. The other arguments are those of a call.
        """
        return self(list(batch_text_or_text_pairs), **_with_version_4_options(args, kwargs))

    def encode(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        """The ids of a text or pair. As in transformers 4, a list of tokens is one text, and is not split again.

        Args:
            text: A text, or its tokens. The other arguments are those of a call.
        """
        options = _with_version_4_options((), kwargs)
        is_list = isinstance(text, (list, tuple)) and len(text) > 0
        if is_list and not options.get("is_split_into_words") and self._are_tokens(text):
            if args or options.keys() - {"add_special_tokens"}:
                raise ValueError("With a list of tokens, encode takes only add_special_tokens. Pass the text itself.")
            ids = self.convert_tokens_to_ids(list(text))
            return self._with_special_tokens(ids) if options.get("add_special_tokens", True) else ids
        return super().encode(text, *args, **options)

    def _are_tokens(self, strings: Sequence[Any]) -> bool:
        """Whether a list is the tokens of one text, as in transformers 4, and not a batch of texts, as in version 5."""
        return all(isinstance(string, str) and len(string.split()) <= 1 for string in strings)

    def _with_special_tokens(self, ids: Any) -> Any:
        return ids

    if TYPE_CHECKING:  # transformers leaves this without annotations.

        def __call__(self, *args: object, **kwargs: object) -> BatchEncoding: ...

    @cached_property
    def _ids(self) -> dict[str, int]:
        return self.get_vocab()

    @cached_property
    def _plain_backend(self) -> Tokenizer:
        """A copy that only segments."""
        state = json.loads(self._tokenizer.to_str()) | {"truncation": None, "padding": None, "post_processor": None}
        return Tokenizer.from_str(json.dumps(self.encoder_class.plain_state(state)))

    def _forget_copies(self) -> None:
        """Call this when the backend has changed."""
        for name in ("_ids", "_plain_backend"):
            vars(self).pop(name, None)

    def _new_encoder(self, keeps_overflow: bool) -> BatchEncoder:
        return BatchEncoder(self._tokenizer, lambda: self._plain_backend, keeps_overflow)

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        """Overridden because every way of adding a token ends here, and changes the backend."""
        self._forget_copies()
        return super()._add_tokens(new_tokens, special_tokens)

    def _get_padding_truncation_strategies(self, *args: object, **kwargs: object) -> object:
        """Overridden because this is the one place where both a call and `pad` settle on a length."""
        padding, truncation, max_length, rest = super()._get_padding_truncation_strategies(
            *args, **_with_version_4_options((), kwargs)
        )
        if max_length is None or not _is_unlimited(max_length):
            return padding, truncation, max_length, rest
        padding = PaddingStrategy.LONGEST if padding == PaddingStrategy.MAX_LENGTH else padding
        return padding, TruncationStrategy.DO_NOT_TRUNCATE, None, rest

    def _encode_plus(self, *args: Any, **kwargs: Any) -> BatchEncoding:
        """Overridden because there is no hook between segmenting and truncating: a twin gets a stand-in backend."""
        for name in ("add_eos", "add_double_eos"):
            if kwargs.get(name):
                raise TypeError(f"The tokenizer has no option {name!r}. Write the end token into the text instead.")
        encoder = self._new_encoder(keeps_overflow=bool(kwargs.get("return_overflowing_tokens")))
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _tokenizer=encoder)
        with _ENCODING:
            return super(RecurrentTokenizer, twin)._encode_plus(*args, **kwargs)


def model_config_beside(name: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.json` in the place that `from_pretrained` loads a tokenizer from, or nothing."""
    where = {option: options[option] for option in _WHERE_FILES_ARE if option in options}
    return {} if Path(name).is_file() else PreTrainedConfig.get_config_dict(name, **where)[0]


def _is_unlimited(length: float) -> bool:
    return length < 0 or length in (NO_LENGTH_LIMIT, NO_LENGTH_LIMIT - 1) or length >= 2**31 - 1


def _with_version_4_options(positional: Sequence[object], options: dict[str, Any]) -> dict[str, Any]:
    options |= zip(("add_special_tokens", "padding", "truncation", "max_length", "stride"), positional, strict=False)
    if options.pop("pad_to_max_length", False):  # Version 5 would ignore it. In version 4 it truncated too.
        options["padding"] = options.get("padding") or "max_length"
        options["truncation"] = True if options.get("truncation") is None else options["truncation"]
    if (strategy := options.pop("truncation_strategy", None)) is not None:
        options["truncation"] = strategy
    return options
