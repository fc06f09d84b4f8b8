"""XLNet as a part of another model, saved by transformers or by us and loaded by the other."""

import pytest
import torch
import transformers as hf
from helpers import VOCAB, XLNET, close, randomise, stock_xlnet, tokens
from safetensors.torch import load_file, save_file

import transformers_xl as xl
from transformers_xl.modeling.xlnet.projections import use_linear_layers

DECODER = {"vocab_size": VOCAB, "n_embd": 24, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}


class PairConfig(hf.PreTrainedConfig):
    model_type = "pair"


class Pair(hf.PreTrainedModel):
    """Two XLNets of different shapes from the Auto class, and one that is always transformers' own."""

    config_class = PairConfig

    def __init__(self, config):
        super().__init__(config)
        self.encoder = hf.AutoModel.from_config(hf.AutoConfig.for_model("xlnet", **XLNET))
        self.other = hf.AutoModelForSequenceClassification.from_config(hf.XLNetConfig(**XLNET | {"n_head": 2}))
        self.stock = hf.XLNetModel(hf.XLNetConfig(**XLNET))
        self.post_init()

    def forward(self, input_ids, decoder_input_ids):
        return (torch.cat([part(input_ids)[0].flatten() for part in self.children()]),)


def build(cls):
    if cls is Pair:
        return randomise(Pair(PairConfig()))
    parts = hf.AutoConfig.for_model("xlnet", **XLNET), hf.GPT2Config(**DECODER)
    return randomise(cls(hf.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)))


@pytest.mark.parametrize("cls", [Pair, hf.EncoderDecoderModel])
def test_both_directions_are_exact(cls, tmp_path):
    inputs = {"input_ids": tokens(2, 7), "decoder_input_ids": tokens(2, 3)}
    with stock_xlnet():
        stock = build(cls)
        stock.save_pretrained(tmp_path / "stock")
    ours, info = cls.from_pretrained(tmp_path / "stock", output_loading_info=True)
    assert type(ours.encoder) is xl.XLNetModel and type(stock.encoder) is hf.XLNetModel and not any(info.values())
    close(ours(**inputs)[0], stock(**inputs)[0])
    if cls is not Pair:
        options = {"decoder_start_token_id": 1, "max_new_tokens": 4}
        close(ours.generate(inputs["input_ids"], **options), stock.generate(inputs["input_ids"], **options))
    ours.save_pretrained(tmp_path / "again")
    close(*(load_file(tmp_path / name / "model.safetensors") for name in ("again", "stock")), 0)

    fresh = build(cls)
    fresh.save_pretrained(tmp_path / "fresh")
    with stock_xlnet():
        loaded, info = cls.from_pretrained(tmp_path / "fresh", output_loading_info=True)
    assert not any(info.values())
    close(loaded(**inputs)[0], fresh(**inputs)[0])


def test_a_folder_with_linear_weights_loads_and_is_saved_in_the_stock_format(tmp_path):
    """That is how release 0.1.0 saved a nested XLNet."""
    model = build(Pair)
    model.save_pretrained(tmp_path)
    stock = load_file(tmp_path / "model.safetensors")
    for part in (model.encoder, model.other.transformer):
        for layer in part.layer:
            use_linear_layers(layer.rel_attn)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    Pair.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    close(load_file(tmp_path / "again/model.safetensors"), stock, 0)


def test_either_side_s_config_serves_the_other_s_model():
    for model in (hf.XLNetModel(xl.XLNetConfig(**XLNET)), xl.XLNetModel(hf.XLNetConfig(**XLNET))):
        model.config.output_attentions = True
        assert len(model(tokens(1, 4)).attentions) == XLNET["n_layer"]
