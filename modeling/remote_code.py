"""Joining a module and all that it imports from this package into one file, to ship beside a saved model."""

import ast
from pathlib import Path


def joined_source(entry: Path) -> str:
    """The source of `entry` after that of its relative imports, each once, in the order that Python would run them."""
    parts: dict[Path, str] = {}

    def visit(file: Path) -> None:
        if file in parts:
            return
        source = file.read_text(encoding="utf-8")
        lines = source.splitlines(keepends=True)
        for node in ast.parse(source).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                target = file.parents[node.level - 1].joinpath(*str(node.module).split("."))
                visit(target / "__init__.py" if target.is_dir() else target.with_suffix(".py"))
                for index in range(node.lineno - 1, node.end_lineno or 0):
                    lines[index] = ""
        parts[file] = "".join(lines)

    visit(entry)
    return "\n\n".join(parts.values())
