"""Reading pickles without running them.

Nothing that a file names is imported or called. A name on the allow-list becomes a `StandIn`, which only records what
the file asked of it, and any other name is refused.
"""

import os
import pickle
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

ALLOWED_NAMES = re.compile(
    r"""
      collections\.(Counter|OrderedDict) | (builtins|__builtin__)\.(set|bytes) | _codecs\.encode | re\._compile
    | argparse\.Namespace | pytorch_transformers\.tokenization_gpt2\.GPT2Tokenizer | (regex\.)?_regex\.compile
    | numpy\.(dtype|ndarray) | numpy\._?core\.multiarray\.(_reconstruct|scalar) | numpy\._?core\.numeric\._frombuffer
    | (__main__|data_utils\w*)\.Corpus | (utils\.)?vocabulary\.(OpenAI)?Vocab
    | sacremoses\.normalize\.MosesPunctNormalizer | sacremoses\.tokenize\.Moses(Det|T)okenizer
    | tokenizers\.AddedToken | transformers\.tokenization_utils(_base)?\.(Trie|AddedToken)
    | torch\.(Size|(Float|Half|BFloat16|Double|Long|Int|Byte)Storage) | torch\._utils\._rebuild_(parameter|tensor_v2)
    | torch\.nn\.backends\.thnn\._get_thnn_function_backend
    | torch\.nn\.modules\.(activation\.ReLU|container\.(ModuleList|ParameterList|Sequential)|dropout\.Dropout
                          |linear\.Linear|normalization\.LayerNorm|sparse\.Embedding)
    | mem_transformer\.(MemTransformerLM|AdaptiveEmbedding|PositionalEmbedding|PositionwiseFF
                       |(Rel(Partial)?Learnable)?(DecoderLayer|MultiHeadAttn))
    | (utils\.)?proj_adaptive_softmax\.ProjectedAdaptiveLogSoftmax
    """,
    re.VERBOSE,
)
MAX_KEPT_STRING = 2**20
"""Longer strings are the token arrays of a cached corpus, hundreds of megabytes that nothing here needs."""
MAX_OPERATIONS = 50_000_000
"""The largest released vocabulary, with 793,470 words, takes about a quarter of this."""
TORCH_MAGIC = 0x1950A86A20F9469CFC6C


class PickleError(ValueError):
    """A pickle is damaged or names something that is not allowed."""


@dataclass(eq=False, repr=False)
class StandIn:
    """A class, a function, or the result of calling one: its name, arguments, state and dictionary items."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


def entries(value: object) -> dict[Any, Any]:
    """The items of a dictionary or of a stand-in for one, or the attributes of a stand-in for an object."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, StandIn):
        raise PickleError(f"The pickle holds a {type(value).__name__} where an object or a dictionary belongs.")
    if not value.name.startswith("collections."):
        return value.state if isinstance(value.state, dict) else {}
    pairs = value.args[0] if value.args else []  # Python 2 passes an OrderedDict's items as an argument.
    if isinstance(pairs, dict):
        return pairs
    if not (isinstance(pairs, list) and all(isinstance(p, (list, tuple)) and len(p) == 2 for p in pairs)):
        raise PickleError("The pickle holds a damaged dictionary.")
    return {**{_key(key): item for key, item in pairs}, **value.items}


def _key(key: object) -> object:
    # Hashing nested tuples can take exponential time, or overflow the stack.
    if isinstance(key, tuple) and len(key) == 2 and all(isinstance(part, str) for part in key):  # A merge of BPE.
        return key
    if not isinstance(key, (str, bytes, int, float, StandIn, type(None))):
        raise PickleError(f"The pickle uses a {type(key).__name__} as a dictionary key, which is not supported.")
    return key


class InertUnpickler(pickle._Unpickler):
    """Python's own pickle machine, with every operation that would run code, or trust a length, replaced."""

    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: IO[bytes], name: str, size: int) -> None:
        super().__init__(file)
        self.file, self.name, self.size = file, name, size
        self.from_python2 = False
        self.references: list[StandIn] = []
        """What the pickle points to outside itself: in PyTorch's files, the storages."""
        self.dispatch = _Operations()  # type: ignore[misc]

    def load(self) -> Any:
        """Read the next pickle in the file."""
        self.memo: dict[int, Any] = {}
        try:
            return super().load()
        except PickleError as error:
            raise PickleError(f"{self.name}: {error}") from None
        except Exception as error:  # A damaged file can make the machine fail in any way.
            raise PickleError(f"{self.name} is truncated, corrupt or no pickle ({type(error).__name__}).") from error

    def load_past_torch_header(self) -> Any:
        """Read a plain pickle, or the object in a file of PyTorch's pre-zip format."""
        first = self.load()
        if not (isinstance(first, int) and first == TORCH_MAGIC):
            return first
        self.load(), self.load()  # The format's version, and facts about the machine that wrote it.
        return self.load()

    def find_class(self, module: str, name: str) -> StandIn:
        full_name = f"{module}.{name}"
        if not ALLOWED_NAMES.fullmatch(full_name):
            raise PickleError(f"it names {full_name[:100]!r}, which no supported code base writes. Nothing was run.")
        return StandIn(full_name)

    def persistent_load(self, pid: object) -> StandIn:
        reference = StandIn("persistent", pid if isinstance(pid, tuple) else (pid,))
        if reference.args[:1] == ("module",):  # Old files carry each class's source text, to warn if it has changed.
            return reference.args[1]  # type: ignore[no-any-return]
        self.references.append(reference)
        return reference

    def call(self) -> None:
        args, callee = self.stack.pop(), self.stack.pop()
        if not isinstance(args, tuple):
            raise PickleError("it is corrupt: a call has no arguments.")
        self.stack.append(StandIn(callee.name, args))

    def build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state

    def set_items(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        items = target.items if isinstance(target, StandIn) else target
        items.update(zip(map(_key, flat[::2]), flat[1::2], strict=True))

    def new_dict(self) -> None:
        flat = self.pop_mark()
        self.stack.append({})
        self.set_items(flat)

    def add_items(self) -> None:
        items = self.pop_mark()
        self.stack[-1].update(map(_key, items))

    def sized(self, length_format: str, convert: Callable[[bytes], Any]) -> None:
        """Push a string of any kind, after checking its declared length against the file's."""
        (length,) = struct.unpack(length_format, self.read(struct.calcsize(length_format)))
        if length > self.size - self.file.tell():
            raise PickleError(f"it is truncated or corrupt: it declares a string of {length:,} bytes past its end.")
        if length > MAX_KEPT_STRING:
            self.file.seek(length, os.SEEK_CUR)
        self.stack.append(None if length > MAX_KEPT_STRING else convert(self.read(length)))

    def _decode_string(self, value: bytes) -> str:
        self.from_python2 = True
        return value.decode("utf-8", "surrogateescape")


def _text(value: bytes) -> str:
    return value.decode("utf-8", "surrogatepass")


class _Operations(dict[int, Callable[[Any], Any]]):
    """The machine's table of operations, which also counts them."""

    def __init__(self) -> None:
        replaced: dict[bytes, Callable[[InertUnpickler], Any]] = {
            pickle.REDUCE: InertUnpickler.call,
            pickle.NEWOBJ: InertUnpickler.call,
            pickle.BUILD: InertUnpickler.build,
            pickle.DICT: InertUnpickler.new_dict,
            pickle.ADDITEMS: InertUnpickler.add_items,
            pickle.SETITEM: lambda m: m.set_items([m.stack.pop(-2), m.stack.pop()]),
            pickle.SETITEMS: lambda m: m.set_items(m.pop_mark()),
            pickle.FRAME: lambda m: m.read(8),  # A frame is only a hint to read ahead.
            pickle.BINSTRING: lambda m: m.sized("<I", m._decode_string),
            pickle.BINUNICODE: lambda m: m.sized("<I", _text),
            pickle.BINUNICODE8: lambda m: m.sized("<Q", _text),
            pickle.BINBYTES: lambda m: m.sized("<I", bytes),
            pickle.BINBYTES8: lambda m: m.sized("<Q", bytes),
            pickle.BYTEARRAY8: lambda m: m.sized("<Q", bytes),
        }
        refused = (
            pickle.INST,
            pickle.OBJ,
            pickle.NEWOBJ_EX,
            pickle.EXT1,
            pickle.EXT2,
            pickle.EXT4,
            pickle.FROZENSET,
            pickle.LONG4,
            pickle.NEXT_BUFFER,
            pickle.READONLY_BUFFER,
        )
        standard = {code: run for code, run in pickle._Unpickler.dispatch.items() if bytes([code]) not in refused}
        super().__init__(standard | {code[0]: run for code, run in replaced.items()})
        self.count = 0

    def __getitem__(self, code: int) -> Callable[[Any], Any]:
        self.count += 1
        if self.count > MAX_OPERATIONS:
            raise PickleError(f"it has more than {MAX_OPERATIONS:,} operations, the limit.")
        if code not in self:
            raise PickleError(f"it is corrupt, no pickle, or uses an operation ({code:#04x}) that is not allowed.")
        return super().__getitem__(code)
