"""A push that asks for privacy never reaches a public repository."""

import peft
import pytest
from helpers import tiny
from transformers import Trainer, TrainingArguments

import transformers_xl as xl


def trainer(cls, model, folder, name, **options):
    return cls(model, TrainingArguments(folder, use_cpu=True, hub_model_id=name, hub_private_repo=True, **options))


PUSHES = {
    "push": lambda model, folder, name: (model.save_pretrained(folder), xl.push(folder, name, private=True)),
    "model": lambda model, folder, name: model.push_to_hub(name, private=True),
    "config": lambda model, folder, name: model.config.push_to_hub(name, private=True),
    "tokenizer": lambda _, folder, name: xl.TransfoXLTokenizer.from_text(["a"]).push_to_hub(name, private=True),
    "save": lambda model, folder, name: model.save_pretrained(folder, push_to_hub=True, repo_id=name, private=True),
    "Trainer": lambda *where: trainer(Trainer, *where).push_to_hub(),
    "Trainer, from the start": lambda *where: trainer(Trainer, *where, push_to_hub=True).save_model(),
    "MemoryTrainer": lambda *where: trainer(xl.MemoryTrainer, *where).push_to_hub(),
    "PEFT": lambda model, _, name: peft.get_peft_model(model, peft.LoraConfig()).push_to_hub(name, private=True),
}


@pytest.mark.parametrize("way", PUSHES)
@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_a_private_push(cls, way, tmp_path, hub):
    hub.repositories["user/public"] = {}
    with pytest.raises(OSError, match="user/public exists and is public"):
        PUSHES[way](tiny(cls), tmp_path, "public")
    assert hub.repositories["user/public"] == {}
    PUSHES[way](tiny(cls), tmp_path, "new")
    assert hub.private == {"user/new"} and hub.repositories["user/new"]
