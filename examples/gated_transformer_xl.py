"""The gated Transformer-XL of Parisotto et al. (arXiv 1910.06764): norms first, and gates in place of residuals."""

from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from transformers_xl import TransfoXLConfig, TransfoXLLayer, TransfoXLLMHeadModel


class GatedConfig(TransfoXLConfig):
    model_type = "gated-transfo-xl"  # So that nothing loads these weights without their gates.
    pre_lnorm: bool = True
    gate_bias: float = 2.0


class Gate(nn.Module):
    """A GRU's gate. The bias starts it nearly shut, so that a new layer is close to the identity."""

    def __init__(self, config: GatedConfig) -> None:
        super().__init__()
        self.gate_bias = config.gate_bias
        self.gates = nn.Linear(2 * config.d_model, 2 * config.d_model)
        self.candidate = nn.Linear(2 * config.d_model, config.d_model, bias=False)

    def forward(self, stream: Tensor, update: Tensor) -> Tensor:
        reset, opening = self.gates(torch.cat([update, stream], dim=-1)).chunk(2, dim=-1)
        candidate = self.candidate(torch.cat([update, reset.sigmoid() * stream], dim=-1)).tanh()
        return stream + (opening - self.gate_bias).sigmoid() * (candidate - stream)


class GatedLayer(TransfoXLLayer):
    def __init__(self, config: GatedConfig) -> None:
        super().__init__(config)
        self.attention_gate, self.feed_forward_gate = Gate(config), Gate(config)

    def forward(self, hidden: Tensor, *context: object) -> tuple:
        update, *rest = self.dec_attn(hidden, *context, residual=False)
        hidden = self.attention_gate(hidden, update.relu())
        return self.feed_forward_gate(hidden, self.pos_ff(hidden, residual=False).relu()), *rest


class GatedTransformerXL(TransfoXLLMHeadModel):
    config: GatedConfig
    _no_split_modules = ["GatedLayer"]

    def __init__(self, config: GatedConfig) -> None:
        super().__init__(config)
        self.transformer.layers = nn.ModuleList(GatedLayer(config) for _ in range(config.n_layer))
        self.post_init()


AutoConfig.register(GatedConfig.model_type, GatedConfig)
AutoModelForCausalLM.register(GatedConfig, GatedTransformerXL)

if __name__ == "__main__":
    sizes = {"d_model": 32, "d_embed": 32, "n_layer": 2, "n_head": 2, "d_head": 16, "d_inner": 64}
    model = GatedTransformerXL(GatedConfig(vocab_size=10, mem_len=8, eos_token_id=None, **sizes))
    optimizer, mems = torch.optim.Adam(model.parameters(), 1e-2), None
    for digits in (torch.arange(700)[None] % 10).split(7, dim=1):  # Learn to count.
        output = model(digits, shift_labels=(digits + 1) % 10, mems=mems)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mems = output.mems
    with torch.no_grad():  # The check for any layer of your own: reading in two calls must change nothing.
        digits = torch.arange(8)[None]
        in_parts = model.eval()(digits[:, 5:], mems=model(digits[:, :5]).mems).logits
        torch.testing.assert_close(in_parts, model(digits).logits[:, 5:], atol=1e-4, rtol=0)
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        print(AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([[3]]), max_new_tokens=9).tolist())
