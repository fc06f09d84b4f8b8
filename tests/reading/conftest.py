import json

import pytest


@pytest.fixture
def saved(tmp_path):
    """Saves a text, or a list of objects as JSON Lines."""

    def save(name, content):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return save
