"""Pipelines, PEFT, sentence-transformers, offloading and quantisation, each with the real library."""

import pytest
import torch
from every_head import HEADS, labelled
from helpers import close, padded, saved_with_tokenizer, story, tiny, tokens
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, QuantoConfig, pipeline

import transformers_xl as xl

TEXTS = [line for line in story(8).splitlines() if line][:6] + ["coal"]
LANGUAGE_MODELS = [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel]
ENTAILMENT = {"id2label": {0: "contradiction", 1: "entailment"}, "label2id": {"contradiction": 0, "entailment": 1}}


def same(actual, expected):
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(same(actual[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(same, actual, expected))
    return actual == (expected if isinstance(expected, (str, type(None))) else pytest.approx(expected, abs=1e-4))


@pytest.mark.parametrize(
    "task, cls, inputs, options",
    [
        *[("text-generation", cls, TEXTS, {"max_new_tokens": 5, "do_sample": False}) for cls in LANGUAGE_MODELS],
        *[("feature-extraction", cls, TEXTS, {}) for cls in (xl.TransfoXLModel, xl.XLNetModel)],
        *[
            (task, cls, TEXTS, options)
            for cls in (xl.TransfoXLForSequenceClassification, xl.XLNetForSequenceClassification)
            for task, options in (
                ("text-classification", {}),
                ("zero-shot-classification", {"candidate_labels": ["coal", "a book"]}),
            )
        ],
        ("token-classification", xl.XLNetForTokenClassification, TEXTS, {}),
        ("token-classification", xl.XLNetForTokenClassification, TEXTS, {"aggregation_strategy": "first"}),
        ("token-classification", xl.TransfoXLForTokenClassification, TEXTS, {}),
        ("fill-mask", xl.XLNetLMHeadModel, [f"<mask> {text}" for text in TEXTS], {}),
        *[
            (
                "question-answering",
                cls,
                [{"question": "who?", "context": text * 5} for text in TEXTS],
                {"max_seq_len": 48, "top_k": 2},
            )
            for cls in (xl.XLNetForQuestionAnswering, xl.XLNetForQuestionAnsweringSimple)
        ],
    ],
)
def test_pipelines_give_one_result_at_any_batch_size(task, cls, inputs, options, tmp_path):
    run = pipeline(task, saved_with_tokenizer(cls, tmp_path, **ENTAILMENT))
    assert type(run.model) is cls and type(run.tokenizer).__module__.startswith("transformers_xl")
    assert same(run(inputs, batch_size=5, **options), run(inputs, **options))


@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
def test_generation_has_no_hidden_prompt(cls, tmp_path):
    run = pipeline("text-generation", saved_with_tokenizer(cls, tmp_path))
    for prefix in ("", "her daughter saw coal . "):
        inputs = run.tokenizer(prefix + "the miller", add_special_tokens=False, return_tensors="pt")
        expected = run.tokenizer.decode(run.model.generate(**inputs, max_new_tokens=5)[0], skip_special_tokens=True)
        (result,) = run("the miller", max_new_tokens=5, do_sample=False, **({"prefix": prefix} if prefix else {}))
        assert result["generated_text"] == expected[expected.index("the miller") :]


def test_fill_mask_uses_the_query_stream(tmp_path):
    run = pipeline("fill-mask", saved_with_tokenizer(xl.XLNetLMHeadModel, tmp_path))
    (best,) = xl.fill_blanks(run.model, run.tokenizer, "the _ sold flour", top_k=1)
    (found,) = run("the <mask> sold flour", targets=best.tokens)
    assert found["score"] == pytest.approx(torch.tensor(best.log_prob).exp().item(), abs=1e-5)


def test_answers_come_with_their_offsets(tmp_path):
    run, context = (
        pipeline("question-answering", saved_with_tokenizer(xl.XLNetForQuestionAnsweringSimple, tmp_path)),
        story(99),
    )
    found = run(question="Who sold flour?", context=context)
    assert found["answer"] == context[found["start"] : found["end"]] != "" and 0 < found["score"] <= 1
    with pytest.raises(ValueError, match="needs a context"):
        run(question="Who?", context=" ")


@pytest.mark.parametrize("cls", HEADS)
def test_lora_reaches_attention_trains_heads_reloads_and_merges(cls, tmp_path):
    kinds = {"LMHead": "CAUSAL_LM", "Sequence": "SEQ_CLS", "Token": "TOKEN_CLS", "Question": "QUESTION_ANS"}
    task_type = next((kind for part, kind in kinds.items() if part in cls.__name__), None)
    model, inputs = (
        get_peft_model(tiny(cls), LoraConfig(task_type=task_type)),
        labelled(cls, padded([tokens(7), tokens(4)], "left")),
    )
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert type(model.get_base_model()) is cls and any("_attn" in name for name in trained)
    heads = {name for name, _ in tiny(cls).named_children()} - {"transformer", "crit", "lm_loss"}
    assert all(any(f".{head}." in name for name in trained) for head in heads)
    before, optimizer = model(**inputs).loss, torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(3):
        model(**inputs).loss.backward()
        optimizer.step()
    after = model(**inputs).loss
    assert after < before
    model.save_pretrained(tmp_path)
    reloaded = PeftModel.from_pretrained(tiny(cls), tmp_path)
    close(reloaded(**inputs).loss, after, 1e-6)
    close(reloaded.merge_and_unload()(**inputs).loss, after)


@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
def test_caches_follow_adapter_switches(cls):
    config = {"task_type": "CAUSAL_LM", "init_lora_weights": False}
    model, ids = get_peft_model(tiny(cls), LoraConfig(**config)).eval(), tokens(2, 5)
    model.add_adapter("other", LoraConfig(**config))
    base = model.eval().base_model
    for switch in (
        lambda: model.set_adapter("other"),
        base.disable_adapter_layers,
        base.enable_adapter_layers,
        model.merge_adapter,
    ):
        with torch.no_grad():
            mems = model(ids).mems
            switch()
            cached = model(ids, mems=mems).logits
        close(cached, model(ids, mems=list(mems)).logits.detach())
    assert model.generate(input_ids=ids, max_new_tokens=3, min_new_tokens=3).shape == (2, 8)


@pytest.mark.parametrize("options", [{}, {"cutoffs": [], "div_val": 1, "d_embed": 24}], ids=str)
def test_prompt_tuning_embeds_as_the_model_does(options):
    base, ids = tiny(xl.TransfoXLLMHeadModel, **options), tokens(1, 5)
    model = get_peft_model(base, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    embedded = torch.cat([model.get_prompt(1), base.get_input_embeddings()(ids)], dim=1)
    close(model(input_ids=ids).logits, base(inputs_embeds=embedded).logits)


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
def test_sentence_transformers(cls, tmp_path):
    encoder = SentenceTransformer(saved_with_tokenizer(cls, tmp_path / "model"))
    assert any(type(module) is cls for module in encoder.modules())
    expected = encoder.encode(TEXTS, batch_size=1, convert_to_tensor=True)
    close(encoder.encode(TEXTS, convert_to_tensor=True), expected)
    encoder.save(str(tmp_path / "saved"))
    close(SentenceTransformer(str(tmp_path / "saved")).encode(TEXTS, convert_to_tensor=True), expected)


@pytest.mark.parametrize("offloaded", ["layers", "all"])
@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
@torch.no_grad()
def test_offloading_to_disk(cls, offloaded, tmp_path):
    exact, ids = tiny(cls), tokens(2, 6)
    exact.save_pretrained(tmp_path / "model")
    parts = [name for name, _ in exact.named_children() if name != "transformer"]
    parts += [f"transformer.{name}" for name in {key.split(".")[0] for key in exact.transformer.state_dict()}]
    on_disk = [name for name in parts if "layer" in name or (offloaded == "all" and "mask_emb" not in name)]
    device_map = {name: "disk" if name in on_disk else "cpu" for name in parts}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "offload"
    )
    assert type(model) is cls and any(parameter.is_meta for parameter in model.parameters())
    close(model(ids, mems=model(ids).mems).logits, exact(ids, mems=exact(ids).mems).logits)
    assert torch.equal(model.generate(ids, max_new_tokens=4), exact.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
@torch.no_grad()
def test_int8_reaches_attention(cls):
    exact, ids = cls(tiny(cls).config).eval(), tokens(2, 6)
    model = torch.ao.quantization.quantize_dynamic(exact, {torch.nn.Linear})
    assert type(model) is cls and not any(type(module) is torch.nn.Linear for module in model.modules())
    assert not [
        name
        for name, parameter in model.named_parameters()
        if "_attn" in name and "weight" in name and parameter.dim() > 1
    ]
    actual, expected = (m(ids, mems=m(ids).mems).logits for m in (model, exact))
    assert 0 < (actual - expected).abs().max() < 0.02


@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
@torch.no_grad()
def test_quanto_reaches_attention(cls, tmp_path):
    quanto = pytest.importorskip("optimum.quanto")
    exact, ids = cls(tiny(cls).config).eval(), tokens(2, 6)
    exact.save_pretrained(tmp_path)
    model = cls.from_pretrained(tmp_path, quantization_config=QuantoConfig(weights="int8"))
    assert any("_attn" in name and isinstance(module, quanto.QLinear) for name, module in model.named_modules())
    actual, expected = (m(ids, mems=m(ids).mems).logits for m in (model, exact))
    assert 0 < (actual - expected).abs().max() < 0.02
