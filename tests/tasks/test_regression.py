"""A regression's checkpoints give real values, while it trains on standardised targets."""

from pathlib import Path

import peft
import pytest
from helpers import close, saved_with_tokenizer
from short_runs import resume, run, stopped, weights
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("cls", [xl.XLNetModel, xl.TransfoXLModel])
def test_a_regression_s_checkpoint_gives_real_values_and_resumes_exactly(cls, lora):
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace(",coal", ",2001").replace(",other", ",2005"))
    options = {"task": "regression", "preset": None, "config_overrides": None, "lora": lora, "learning_rate": 1e-2}
    options["model"] = saved_with_tokenizer(cls, "base")
    run("finetune", "whole", **options)
    checkpoint, tokenizer = "whole/checkpoint-6", AutoTokenizer.from_pretrained("whole")
    if lora:
        base = AutoModelForSequenceClassification.from_pretrained("base", config=AutoConfig.from_pretrained(checkpoint))
        checkpoint = peft.PeftModel.from_pretrained(base, checkpoint).merge_and_unload()
    readers = [pipeline("text-classification", model, tokenizer=tokenizer) for model in ("whole", checkpoint)]
    values = [read("coal .")[0]["score"] for read in readers]
    assert values[1] == pytest.approx(values[0], abs=1e-2) and 1990 < values[0] < 2020
    stopped("finetune", **options)
    resume("finetune")
    close(weights(), weights("whole"), 0)
