"""The code that is saved beside a Transformer-XL, for `trust_remote_code=True` where this package is not installed.

A module and all that it imports from the package are joined into one file. So these modules share one namespace: they
import each other by plain names at their top level, and no name means two things. `joined_source` refuses the rest.
"""

import ast
import builtins
import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import Path

GENERATED_MARK = "# Generated from the transformers-xl package (Apache-2.0). Saving here again replaces this file.\n"
IS_REMOTE_CODE = not __name__.startswith("transformers_xl.")
SHIPPED_MODULES = (__name__, "transformers_xl.")
"""How the names of this package's modules begin, here or in a joined file."""


def is_shipped(definition: object) -> bool:
    """Whether a class or a function is this package's own, here or in a joined file, and not a user's."""
    return definition.__module__.startswith(SHIPPED_MODULES)


def save_code(entry: Path, folder: Path, name: str) -> Path:
    """Write the joined source of `entry` to `name`.py, or to a numbered name if a user's own file has that one."""
    folder.mkdir(parents=True, exist_ok=True)
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    files, mark = (folder / f"{stem}.py" for stem in names), GENERATED_MARK.strip().encode()
    file = next(file for file in files if not file.exists() or file.read_bytes().startswith(mark))
    file.write_text(joined_source(entry), encoding="utf-8")
    return file


@cache
def joined_source(entry: Path) -> str:
    """The source of `entry` after that of its relative imports, each once, in the order that Python would run them."""
    if (whole := entry.read_text(encoding="utf-8")).startswith(GENERATED_MARK):
        return whole
    parts: dict[Path, str] = {}
    meanings = {name: "a builtin" for name in vars(builtins) if not name.startswith("_")}

    def visit(file: Path, importers: tuple[Path, ...]) -> None:
        if file in importers:
            raise ValueError(f"{file} cannot be joined: it imports itself through {importers[-1]}.")
        source = file.read_text(encoding="utf-8")
        tree, lines = ast.parse(source), dict(enumerate(source.split("\n"), start=1))
        for node in _relative_imports(tree, file):
            target = file.parents[node.level - 1].joinpath(*str(node.module).split("."))
            target = target / "__init__.py" if target.is_dir() else target.with_suffix(".py")
            if target not in parts:
                visit(target, (*importers, file))
            for alias in node.names:
                if alias.asname or alias.name not in meanings:
                    raise ValueError(f"{file} cannot be joined: `{ast.unparse(node)}` must name plain definitions.")
            for number in range(node.lineno, (node.end_lineno or 0) + 1):
                del lines[number]
        for name, meaning in _top_level_names(tree, file):
            if meanings.setdefault(name, meaning) != meaning:
                raise ValueError(f"{file} cannot be joined: `{name}` is also {meanings[name]}.")
        parts[file] = "\n".join(lines.values())

    visit(entry, ())
    return GENERATED_MARK + "\n\n".join(parts.values())


def _relative_imports(tree: ast.Module, file: Path) -> Iterator[ast.ImportFrom]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module == "__future__"):
            if not (node.level and node.module and node in tree.body):
                raise ValueError(f"{file} cannot be joined: `{ast.unparse(node)}` is not a plain, top-level import.")
            yield node


def _top_level_names(node: ast.AST, file: Path) -> Iterator[tuple[str, str]]:
    """Each name that a module binds, and what it stands for. Two modules may import the same thing."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        yield node.name, f"defined in {file}"
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id != "__all__":
        yield node.id, f"defined in {file}"
    elif isinstance(node, ast.Import):
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, module
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _top_level_names(child, file)
