"""An exported folder's README, and the code in it."""

import ast
import sys
from importlib import import_module
from importlib.util import resolve_name
from inspect import getsource

CODE_FILE = "predictor.py"


def predictor_source(bases: list[type], format_class: type | None = None) -> str:
    """One module with a `Predictor`. It has a copy of each definition in this package that these classes need."""
    imports: set[tuple[bool, bool, str]] = set()
    copies: dict[str, str] = {}
    homes: dict[str, str] = {}

    def copy(module: str, name: str) -> None:
        source = getsource(import_module(module))
        for node in ast.parse(source).body:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                node.names = [alias for alias in node.names if (alias.asname or alias.name) == name]
                if node.names and isinstance(node, ast.ImportFrom) and node.level:
                    copy(resolve_name("." * node.level + str(node.module), module.rpartition(".")[0]), name)
                elif node.names:
                    line = ast.unparse(node)
                    imports.add((line.split()[1].split(".")[0] not in sys.stdlib_module_names, line[0] == "f", line))
            elif name in _defined(node) and name not in homes:
                homes[name] = module
                for used in ast.walk(node):
                    if isinstance(used, ast.Name):
                        copy(module, used.id)
                first = min(own.lineno for own in (node, *getattr(node, "decorator_list", ())))
                copies[name] = "\n".join(source.split("\n")[first - 1 : node.end_lineno])
            elif name in _defined(node) and homes[name] != module:
                raise ValueError(f"{homes[name]} and {module} both define {name}, so they cannot be joined.")

    for cls in filter(None, (format_class, *bases)):
        copy(cls.__module__, cls.__name__)
    groups = ["\n".join(line for kind, _, line in sorted(imports) if kind == group) for group in (False, True)]
    body = f"format_class = {format_class.__name__}" if format_class else "pass"
    own = f"class Predictor({', '.join(base.__name__ for base in bases)}):\n    {body}"
    return "\n\n\n".join(["\n\n".join(groups), *dict.fromkeys(copies.values()), own]) + "\n"


def _defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Assign):
        return [target.id for target in ast.walk(node.targets[0]) if isinstance(target, ast.Name)]
    return [node.name] if isinstance(node, (ast.ClassDef, ast.FunctionDef)) else []


def readme(title: str, code: str, calls: list[str]) -> str:
    """No text of the user's is in it. Labels and lengths are read from `config.json`."""
    example = "\n".join(['predictor = Predictor(".")  # This folder.', *(f"print(predictor.{call})" for call in calls)])
    return f"""# {title} in ONNX

`model.onnx` was written by `transformers-xl export`, which checked the code below against PyTorch.

```console
pip install onnxruntime "tokenizers<1" numpy
```

Run the code in this folder, or import `Predictor` from `{CODE_FILE}`, which is the same code. Its settings are under
`serving` in `config.json`.

```python
{code}

{example}
```
"""
