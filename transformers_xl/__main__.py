"""`python -m transformers_xl`, which is also how `torchrun -m transformers_xl` starts a command."""

from .cli.commands import main

raise SystemExit(main())
