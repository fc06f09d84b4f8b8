"""The examples that build on the core: a model of one's own, a server and an agent."""

import runpy

import pytest
import torch
from helpers import ROOT, TRANSFO_XL, close, padded, randomise, rows_projected, saved_with_tokenizer, tiny, tokens
from transformers import AutoModelForCausalLM

import transformers_xl as xl


def example(name, **options):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), **options)


def test_the_gated_model_learns_remembers_caches_and_reloads(tmp_path, capsys):
    gated = example("gated_transformer_xl", run_name="__main__")
    assert capsys.readouterr().out.strip() == "[[3, 4, 5, 6, 7, 8, 9, 0, 1, 2]]"
    model = gated["GatedTransformerXL"](gated["GatedConfig"](**TRANSFO_XL, dropout=0.0, gate_bias=1.0))
    assert all(0 < parameter.std() < 0.1 for name, parameter in model.named_parameters() if "r_w_bias" in name)
    randomise(model).save_pretrained(tmp_path)
    loaded, ids = AutoModelForCausalLM.from_pretrained(tmp_path), tokens(2, 30)
    assert type(loaded) is type(model) and loaded.config.pre_lnorm and loaded.config.gate_bias == 1
    with torch.no_grad():
        close(loaded(ids[:, 21:], mems=loaded(ids[:, :21]).mems).logits, model(ids).logits[:, 21:])
    with rows_projected(loaded) as rows:
        output = loaded.generate(
            ids, max_new_tokens=3, eos_token_id=-1, return_dict_in_generate=True, output_logits=True
        )
    close(torch.stack(output.logits, dim=1), model(output.sequences).logits[:, 29:-1])
    assert rows[-2:] == [1, 1]
    model.train().gradient_checkpointing_enable()
    model(**padded([tokens(9), tokens(4)], "left"), labels=ids[:, :9]).loss.backward()
    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if "gate" in name)


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_served_streams_get_what_they_would_alone(cls, tmp_path, monkeypatch, capsys):
    server, model = example("serve_streams"), tiny(cls, mem_len=9, eos_token_id=None)
    requests = [server["Request"](tokens(size).tolist(), length) for size, length in ((3, 9), (12, 1), (1, 4), (5, 14))]
    assert sorted(map(id, server["serve"](model, requests, batch_size=2))) == sorted(map(id, requests))
    for request in requests:
        alone = model.generate(torch.tensor([request.prompt]), max_new_tokens=request.length)
        assert request.prompt + request.answer == alone[0].tolist()
    monkeypatch.setattr("sys.argv", ["serve", "the miller", "a book", "--model", saved_with_tokenizer(cls, tmp_path)])
    example("serve_streams", run_name="__main__")
    assert capsys.readouterr().out.startswith("the miller")


def test_the_agent_needs_its_memory(capsys):
    example("memory_agent", run_name="__main__")
    with_memory, without = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert with_memory > 0.95 and without < 0.65


@pytest.mark.parametrize(
    "cls, options", [(xl.TransfoXLModel, {"zero_init_mems": False}), (xl.XLNetModel, {"attn_type": "uni"})]
)
def test_a_replay_in_one_call_gives_what_the_agent_saw_step_by_step(cls, options):
    """The manual's recipe, on episodes that are longer than the memory."""
    model, mems = tiny(cls, mem_len=4, same_length=False, **options), None
    for _ in range(4):
        seen, starts = model.get_input_embeddings()(tokens(3, 7)), torch.rand(3, 7) < 0.15
        first_mems, acted = mems, []
        with torch.no_grad():
            for step in range(7):
                output = model(inputs_embeds=seen[:, [step]], resets=starts[:, [step]], mems=mems, mem_len=-1)
                acted.append(output.last_hidden_state)
                mems = output.mems
        replayed = model(inputs_embeds=seen, resets=starts, mems=first_mems)
        close(replayed.last_hidden_state, torch.cat(acted, dim=1))
        mems = replayed.mems


@pytest.mark.slow
def test_the_recommender_needs_its_memory(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["next_item", "--output-dir", str(tmp_path), "--use-cpu"])
    example("next_item")
    with_memory, without, popular = (float(line.split()[-5]) for line in capsys.readouterr().out.splitlines()[-3:])
    assert with_memory > 0.75 and without < 0.7 and popular < 0.1
