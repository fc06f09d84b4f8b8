"""Serve many streams that come and go, a token at a time in one batch. Each gets what it would get alone."""

import argparse
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from transformers_xl import Memory


@dataclass
class Request:
    prompt: list[int]
    length: int
    answer: list[int] = field(default_factory=list)


def advance(model: PreTrainedModel, requests: list[Request], tokens: list[list[int]], mems: Memory | None) -> Memory:
    """Read `tokens` after `mems`, and add the likeliest next token to each request."""
    output = model(**model.prepare_inputs_for_generation(torch.tensor(tokens, device=model.device), mems=mems))
    for request, token in zip(requests, output.logits[:, -1].argmax(dim=-1).tolist(), strict=True):
        request.answer.append(token)
    return output.mems


@torch.no_grad()
def serve(model: PreTrainedModel, requests: Iterable[Request], batch_size: int) -> Iterator[Request]:
    """Yield each request as it finishes, and give its row to one that is waiting."""
    waiting, active, mems = deque(requests), [], None
    while waiting or active:
        if active:
            mems = advance(model, active, [request.answer[-1:] for request in active], mems)
        while waiting and len(active) < batch_size:
            request = waiting.popleft()
            joining = advance(model, [request], [request.prompt], None)
            mems = Memory.cat([mems, joining]) if active else joining
            active.append(request)
        goes_on = [len(request.answer) < request.length for request in active]
        if not all(goes_on):
            yield from (request for request, stays in zip(active, goes_on, strict=True) if not stays)
            active = [request for request, stays in zip(active, goes_on, strict=True) if stays]
            mems = mems.select_rows(goes_on)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="transfo-xl/transfo-xl-wt103")
    parser.add_argument("--batch-size", type=int, default=3)
    arguments = parser.parse_args()
    tokenizer, model = (
        AutoTokenizer.from_pretrained(arguments.model),
        AutoModelForCausalLM.from_pretrained(arguments.model),
    )
    prompts = tokenizer(arguments.prompts, add_special_tokens=False).input_ids
    queue = [Request(prompt, length=5 + 7 * (index % 3)) for index, prompt in enumerate(prompts)]
    for done in serve(model, queue, arguments.batch_size):
        print(tokenizer.decode(done.prompt + done.answer))
