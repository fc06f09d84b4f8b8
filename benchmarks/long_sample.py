"""Thousands of generated tokens from a trained Transformer-XL, with the time that each took."""

import torch
from experiment import DEVICE, finish, panels, parser
from measuring import TokenClock
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList

import transformers_xl  # noqa: F401

GROUP_SIZE = 100


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", required=True)
    options.add_argument("--prompt", default="the company said")
    arguments = options.parse_args()
    count = 20_000 if arguments.full else 4000
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    clock = TokenClock()
    torch.manual_seed(0)
    output = model.to(DEVICE).generate(
        **tokenizer(arguments.prompt, return_tensors="pt").to(DEVICE),
        max_new_tokens=count + 1,
        do_sample=True,
        top_k=0,
        eos_token_id=None,
        logits_processor=LogitsProcessorList([clock]),
    )
    seconds = torch.tensor(clock.times, dtype=torch.float64).diff()
    milliseconds = 1000 * seconds.view(-1, GROUP_SIZE).median(dim=1).values
    figure, (panel,) = panels(1)
    panel.plot(range(GROUP_SIZE, count + 1, GROUP_SIZE), milliseconds)
    panel.set(
        xlabel="Tokens generated",
        ylabel=f"ms per token, median of {GROUP_SIZE}",
        ylim=(0, 2 * milliseconds.max()),
        title="Time per token",
    )
    first, last = milliseconds[:10].median().item(), milliseconds[-10:].median().item()
    results = {
        "tokens": count,
        "ms_first_thousand": first,
        "ms_last_thousand": last,
        "end": tokenizer.decode(output[0, -60:]),
    }
    finish(arguments.runs, "long-sample", results, figure)
    (arguments.runs / "long-sample.txt").write_text(tokenizer.decode(output[0]), encoding="utf-8")


if __name__ == "__main__":
    main()
