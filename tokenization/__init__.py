"""Both tokenizers. These files import only transformers' own stack and each other, so they can ship to the Hub."""
