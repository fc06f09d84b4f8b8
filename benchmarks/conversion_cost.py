"""Time and peak memory of converting a checkpoint of the released WikiText-103 model's size, with its corpus cache."""

import multiprocessing
import pickle
import sys
import time
from collections import Counter, OrderedDict
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np
from measuring import PeakMemory, hardware
from synthetic_bundle import wikitext_tensors, write_bundle

from transformers_xl import convert

WORDS, CORPUS_TOKENS = 267_735, 103_000_000


class Corpus:
    """Pickled as `__main__.Corpus`, as the authors' script does."""


def write_release(folder: Path) -> None:
    write_bundle(folder / "model" / "model.ckpt-0", wikitext_tensors())
    module = sys.modules["vocabulary"] = ModuleType("vocabulary")
    vars(module)["Vocab"] = type("Vocab", (), {"__module__": "vocabulary"})
    words = ["<eos>", "<unk>", *(f"word{index}" for index in range(WORDS - 2))]
    vocabulary, corpus = module.Vocab(), Corpus()
    vars(vocabulary).update(
        idx2sym=words, sym2idx=OrderedDict(zip(words, range(WORDS), strict=True)), counter=Counter(words)
    )
    vars(corpus).update(vocab=vocabulary, dataset="wt103", train=np.zeros(CORPUS_TOKENS, np.int32))
    (folder / "data").mkdir()
    with (folder / "data" / "cache.pkl").open("wb") as file:
        pickle.dump(corpus, file, protocol=3)


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        writer = multiprocessing.get_context("fork").Process(target=write_release, args=(folder / "release",))
        writer.start()
        writer.join()
        memory, started = PeakMemory(), time.perf_counter()
        report = convert(folder / "release", folder / "converted")
        print(f"{hardware()}: {report['recognised']}, {report['parameters'] * 4 / 2**20:.0f} MiB of weights")
        print(f"{time.perf_counter() - started:.1f} s, peak {memory.extra:.0f} MiB over a base of {memory.before:.0f}")


if __name__ == "__main__":
    main()
