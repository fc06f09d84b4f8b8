"""The `transformers-xl` command."""

from .commands import main

__all__ = ["main"]
