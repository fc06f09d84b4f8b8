import json
import random

import pytest
import torch
from helpers import close, padded, story, tiny, tokens

import transformers_xl as xl
from transformers_xl.tokenization.sentence_piece import CONTROL_SYMBOLS

CLASSIFIERS = [xl.XLNetForSequenceClassification, xl.TransfoXLForSequenceClassification]


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_documents_in_a_batch_are_read_as_if_alone(cls, side, labels):
    model, rows = tiny(cls, segment_len=8, num_labels=labels), [tokens(length) for length in (30, 3, 8, 9, 14, 2)]
    close(model(**padded(rows, side)).logits, torch.cat([model(row[None]).logits for row in rows]))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_hidden_states_cover_the_whole_document(cls, side):
    model, rows = tiny(cls, segment_len=8), [tokens(20), tokens(5)]
    batch = padded(rows, side)
    states, real = torch.stack(model(**batch, output_hidden_states=True).hidden_states), batch["attention_mask"].bool()
    close(states[0][real], model.get_input_embeddings()(batch["input_ids"])[real])
    close(states[:, 1, real[1]], torch.cat(model(rows[1][None], output_hidden_states=True).hidden_states))
    for refused in ({"output_attentions": True}, {"resets": real}):
        with pytest.raises(ValueError, match=f"{min(refused)}.*segment_len"):
            model(**batch, **refused)


def test_segments_are_read_with_memory():
    model, ids = tiny(xl.XLNetForSequenceClassification, segment_len=8), tokens(1, 14)
    first = model(torch.cat([ids[:, :6], ids[:, -2:]], dim=1))
    close(model(ids).logits, torch.maximum(first.logits, model(ids[:, 6:], mems=first.mems).logits))


@pytest.mark.parametrize("preset", ["xlnet-tiny", "transfo-xl-tiny"])
def test_distant_evidence_is_found_whole_and_missed_when_cut(preset, tmp_path):
    draw = random.Random(0)
    for name, count in (("train", 400), ("validation", 100)):
        rows = []
        for index in range(count):
            label = ["guilty", "innocent"][index % 2]
            words = story(12, draw.random()).split()
            words.insert(draw.randrange(32, 48), label)  # Past the first segment, and two or more before the end.
            rows.append(json.dumps({"text": " ".join(words), "label": label}))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    options = {
        "task": "classification",
        "preset": preset,
        "data_dir": tmp_path,
        "max_length": 24,
        "learning_rate": 1e-3,
    }
    options |= {
        "config_overrides": {"d_inner": 64, "n_layer": 1, "mem_len": 24},
        "per_device_train_batch_size": 8,
        "num_train_epochs": 4,
    }
    if preset == "xlnet-tiny":  # A piece for each word. One trained on so few words would spell them out.
        words = [
            *CONTROL_SYMBOLS,
            "<eop>",
            *(f"▁{word}" for word in sorted({*story(99).split(), "guilty", "innocent"})),
        ]
        xl.XLNetTokenizer([(word, 0.0) for word in words]).save_pretrained(tmp_path / "tokenizer")
        options["tokenizer"] = tmp_path / "tokenizer"
    whole, cut = (
        xl.finetune(**options, long_documents=flag, output_dir=tmp_path / str(flag)) for flag in (True, False)
    )
    print(whole["accuracy"], cut["accuracy"])
    assert whole["accuracy"] > 0.95 and whole["truncated"] == 0
    assert cut["accuracy"] < 0.65 and cut["truncated"] == 100
    assert xl.evaluate_task(tmp_path / "True", "classification", data_dir=tmp_path)["accuracy"] == whole["accuracy"]


@pytest.mark.parametrize("cls", CLASSIFIERS)
@torch.no_grad()
def test_100000_tokens_are_classified_in_flat_memory(cls):
    model, held = tiny(cls, segment_len=256, mem_len=256, n_layer=1), []

    def note(module, inputs, output):
        held.append((inputs[0].shape[1], output.mems[0].untyped_storage().nbytes()))

    model.transformer.register_forward_hook(note)
    assert model(tokens(1, 100_000)).logits.isfinite().all()
    assert len(held) > 390 and max(held) == max(held[:10]) and max(held)[0] == 256


@pytest.mark.parametrize("cls", [xl.TransfoXLForSequenceClassification, xl.XLNetForSequenceClassification])
def test_a_compiled_model_needs_few_graphs_for_any_lengths(cls):
    torch.compiler.reset()
    model, graphs = tiny(cls, n_layer=1, segment_len=8, mem_len=8), []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for length in range(9, 80, 6):
        batch = padded([tokens(length), tokens(length // 3)], "right") | {"labels": torch.tensor([0, 1])}
        close(compiled(**batch).logits, model(**batch).logits)
    assert sum("softmax" in graph.code for graph in graphs) <= 3 and len(graphs) <= 8


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_the_base_model_reads_as_its_classifier_does(cls, side):
    model, batch = tiny(cls, segment_len=8, same_length=False), padded([tokens(21), tokens(5)], side)
    expected = model(**batch, output_hidden_states=True).hidden_states[-1]
    close(model.transformer(**batch).last_hidden_state, expected)
    whole = tiny(cls, same_length=False).transformer(**batch)[0]
    close(model.transformer(**batch, segment_len=-1, return_dict=False)[0], whole)
    assert (whole[0] - expected[0]).abs().max() > 0.1


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_the_config_says_how_segments_are_pooled(cls):
    ids, length = tokens(1, 20), 18 if cls.__name__.startswith("XLNet") else 20
    output = tiny(cls, segment_len=8)(ids, output_segments=True)
    by_token = output.segment_logits[0].repeat_interleave(output.segment_lengths[0], dim=0)
    assert len(by_token) == length
    close(output.logits[0], by_token.amax(dim=0))
    close(tiny(cls, segment_len=8, segment_pooling="mean")(ids).logits[0], by_token.mean(dim=0))


def test_the_shape_of_the_segments_depends_only_on_the_padded_length():
    model = tiny(xl.XLNetForSequenceClassification, segment_len=8)
    short, full = (model(**padded([tokens(length)], "right", 30), output_segments=True) for length in (9, 30))
    assert short.segment_logits.shape == full.segment_logits.shape
    assert short.segment_lengths.tolist() == [[6, 1, 0, 0, 0]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_first_token_can_open_every_segment(side):
    model, ids = tiny(CLASSIFIERS[0], segment_len=8, repeated_tokens=[1, 1], summary_type="first"), tokens(1, 12)
    first = model(ids[:, [*range(7), -1]])
    expected = torch.maximum(first.logits, model(ids[:, [0, *range(7, 12)]], mems=first.mems).logits)
    close(model(**padded([ids[0], tokens(30)], side)).logits[:1], expected)
