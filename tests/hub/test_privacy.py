"""A push that asks for privacy never reaches a public repository."""

import pytest
from helpers import tiny
from huggingface_hub import HfApi
from loopback_hub import loopback_hub

import transformers_xl as xl

PUSHES = {
    "push": lambda model, folder, name: (model.save_pretrained(folder), xl.push(folder, name, private=True)),
    "model": lambda model, folder, name: model.push_to_hub(name, private=True),
    "config": lambda model, folder, name: model.config.push_to_hub(name, private=True),
    "tokenizer": lambda _, folder, name: xl.TransfoXLTokenizer.from_text(["a"]).push_to_hub(name, private=True),
    "save": lambda model, folder, name: model.save_pretrained(folder, push_to_hub=True, repo_id=name, private=True),
}


@pytest.mark.parametrize("way", PUSHES)
@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
def test_a_private_push(cls, way, tmp_path, monkeypatch):
    with loopback_hub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(), raising=False)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        hub.repositories["user/public"] = {}
        with pytest.raises(OSError, match="user/public exists and is public"):
            PUSHES[way](tiny(cls), tmp_path, "public")
        assert hub.repositories["user/public"] == {}
        if way == "push":
            PUSHES[way](tiny(cls), tmp_path, "new")
            assert hub.private == {"user/new"} and "config.json" in hub.repositories["user/new"]
