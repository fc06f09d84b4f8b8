"""A published score of Transformer-XL beside ours, from the authors' checkpoint and with their test settings."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import markdown

import transformers_xl as xl
from transformers_xl.options.presets import preset_named

PUBLISHED = {
    "enwik8": ("bits_per_token", 0.99),
    "text8": ("bits_per_token", 1.08),
    "wt103": ("perplexity", 18.3),
    "lm1b": ("perplexity", 21.8),
}
STREAMS = 16
"""As in the authors' `tf/sota` scripts."""


def main(words: list[str] | None = None) -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("corpus", choices=PUBLISHED)
    options.add_argument("checkpoint", help="the authors' folder, such as pretrained_xl/tf_wt103")
    options.add_argument("test_file", type=Path, help="test.txt, as the authors' getdata.sh leaves it")
    options.add_argument("--batch-size", type=int, default=STREAMS, help="fewer streams need less memory")
    arguments = options.parse_args(words)
    if not arguments.test_file.is_file():
        options.error(f"there is no file {arguments.test_file}")
    settings = preset_named(arguments.corpus).config["evaluation"]
    with TemporaryDirectory() as folder:
        xl.convert(arguments.checkpoint, Path(folder, "model"))
        ours = xl.evaluate_file(Path(folder, "model"), arguments.test_file, batch_size=arguments.batch_size, **settings)
    measure, paper = PUBLISHED[arguments.corpus]
    row = [arguments.corpus, measure, f"{ours[measure]:.4f}", paper, ours["tokens"], *map(ours.get, settings)]
    print(markdown(["corpus", "measure", "ours", "paper", "tokens", *settings], [row]))


if __name__ == "__main__":
    main()
