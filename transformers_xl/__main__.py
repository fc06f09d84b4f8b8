"""`python -m transformers_xl`, which is also how `torchrun -m transformers_xl` starts a command."""

from .cli import main

raise SystemExit(main())
