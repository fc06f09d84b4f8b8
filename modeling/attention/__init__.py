"""Attention as the papers define it: who sees whom (`masks.py`), and with what weight (`relative.py`)."""
