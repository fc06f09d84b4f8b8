"""An exported folder's README, and the code in it."""

import ast
import sys
from importlib.util import find_spec
from pathlib import Path

SNIPPETS = f"{__package__}.snippets"
CODE_FILE = "predictor.py"
_TEXT = '"the mill stands on the river"'  # No capital and no full stop, which a vocabulary of characters may lack.
USES = {
    "classification": ("classifies a text or a pair of texts, or gives it a number", f"predict({_TEXT})"),
    "long_document": ("reads one segment of a long document, with the memory of those before", f"predict({_TEXT})"),
    "tagging": ("tags each word of a text", f"predict({_TEXT})"),
    "answering": ("finds the answer to a question in a passage", f'predict("where is the mill", {_TEXT})'),
    "choice": ("scores the options of a question", f'predict({_TEXT}, "it stands on the _", ["river", "hill"])'),
    "language": (
        "predicts tokens for one segment, with the memory of those before",
        'generate("the mill")',
        f"score({_TEXT})",
    ),
}
"""For each snippet: what its graph does, and the calls that the README shows."""


def snippet_source(name: str) -> str:
    """One module, with all imports at the top, from a snippet and those that it imports."""
    imports: set[tuple[bool, bool, str]] = set()
    bodies: dict[str, str] = {}

    def visit(module: str) -> None:
        spec = find_spec(module, SNIPPETS)
        assert spec is not None and spec.origin is not None
        source = Path(spec.origin).read_text(encoding="utf-8")
        header = [node for node in ast.parse(source).body if isinstance(node, (ast.Import, ast.ImportFrom))]
        for node in header:
            if isinstance(node, ast.ImportFrom) and node.level:
                visit("." * node.level + str(node.module))
                continue
            line = ast.unparse(node)
            is_installed = line.split()[1].partition(".")[0] not in sys.stdlib_module_names
            imports.add((is_installed, line.startswith("from"), line))
        bodies[module] = "\n".join(source.split("\n")[header[-1].end_lineno :]).strip()

    visit(f".{name}")
    groups = ["\n".join(line for kind, _, line in sorted(imports) if kind == group) for group in (False, True)]
    return "\n\n".join(groups) + "\n\n" + "\n\n\n".join(bodies.values()) + "\n"


def readme(name: str, family: str) -> str:
    """No text of the user's is in it. Labels and lengths are read from `config.json`."""
    purpose, *calls = USES[name]
    example = "\n".join(['predictor = Predictor(".")  # This folder.', *(f"print(predictor.{call})" for call in calls)])
    return f"""# {family} in ONNX

`model.onnx` {purpose}.
It was written by `transformers-xl export`, which checked the code below against PyTorch.

```console
pip install onnxruntime "tokenizers<1" numpy
```

Run the code in this folder, or import `Predictor` from `{CODE_FILE}`, which is the same code. Its settings are under
`serving` in `config.json`.

```python
{snippet_source(name)}

{example}
```
"""
