"""Turn a trained BERT or DistilBERT into an XLNet, with its classification, tagging or span head if it has one.

The weights are copied. XLNet has relative positions in place of BERT's absolute ones, and learns them here by imitating
the original on your text, which needs no labels. The result keeps BERT's tokenizer, and plain transformers loads it.

It is a stand-in: a real-sized, accurate model to measure and test with. It never had XLNet's pretraining, and it is a
worse base for new tasks than its original. For those, fine-tune the original or a released XLNet.

python examples/bert_to_xlnet.py --model distilbert/distilbert-base-uncased-finetuned-sst-2-english \
    --train-file SST-2/train.tsv --output-dir stand-in
"""

import argparse
import csv
import gzip
import json
import random
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, BatchEncoding, PreTrainedModel

import transformers_xl as xl

TOKENS_PER_STEP = 512
HEADS = {
    "ForSequenceClassification": xl.XLNetForSequenceClassification,
    "ForTokenClassification": xl.XLNetForTokenClassification,
    "ForQuestionAnswering": xl.XLNetForQuestionAnsweringSimple,
}
# In a layer: query, key, value, attention output, first norm, the two feed-forward layers, second norm.
PARTS = {
    "bert": "attention.self.query attention.self.key attention.self.value attention.output.dense "
    "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
    "distilbert": "attention.q_lin attention.k_lin attention.v_lin attention.out_lin "
    "sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm",
}


def read_texts(path: Path, columns: list[str]) -> list[list[str]]:
    """Each example of a file, as one text or a pair."""
    zipped = path.suffix == ".gz"
    kind = Path(path.stem).suffix if zipped else path.suffix
    with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig") as file:
        if kind == ".json":
            passages = [passage for article in json.load(file)["data"] for passage in article["paragraphs"]]
            return [[asked["question"], passage["context"]] for passage in passages for asked in passage["qas"]]
        if kind == ".jsonl":
            rows = [json.loads(line) for line in file if line.strip()]
        elif kind == ".csv":
            rows = list(csv.DictReader(file))
        elif kind == ".tsv":
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        else:
            return [[line] for line in file if line.strip()]
    examples = ([row[name] for name in columns if row.get(name)][:2] for row in rows)
    return [texts for texts in examples if texts]


def make_batches(examples: list[list[str]], tokenizer: Any, length: int, steps: int) -> Iterator[BatchEncoding]:
    """One batch for each step. Long texts are cut into windows of several sizes, so that all lengths are learned."""
    rows: list[dict[str, list[int]]] = []
    shuffled, tokens = cycle(random.sample(examples, len(examples))), 0
    while tokens < steps * TOKENS_PER_STEP:
        texts = next(shuffled)
        is_single = len(texts) == 1
        size = max(length // random.choice([1, 2, 4]), 8) if is_single else length
        windows = tokenizer(
            *([text] for text in texts), truncation=True, max_length=size, return_overflowing_tokens=is_single
        )
        for index, ids in enumerate(windows.input_ids):
            rows.append({name: windows[name][index] for name in tokenizer.model_input_names})
            tokens += len(ids)
    batches: list[list[dict[str, list[int]]]] = [[]]
    for row in sorted(rows, key=lambda row: len(row["input_ids"])):  # Rows of like length need little padding.
        if batches[-1] and (len(batches[-1]) + 0.5) * len(row["input_ids"]) > TOKENS_PER_STEP:
            batches.append([])
        batches[-1].append(row)
    random.shuffle(batches)
    for step in range(steps):
        yield tokenizer.pad(batches[step % len(batches)], return_tensors="pt")


@torch.no_grad()
def copy_body(bert: Any, xlnet: xl.XLNetModel, cls_token_id: int, length: int) -> None:
    """After this, the two differ only in what they know of positions and segments."""
    embeddings, is_bert = bert.embeddings, bert.config.model_type == "bert"
    positions = embeddings.position_embeddings.weight
    # Every token gets the average position, except [CLS], which always comes first.
    offsets = positions[1:length].mean(0).repeat(bert.config.vocab_size, 1)
    offsets[cls_token_id] = positions[0]
    if is_bert:
        offsets += embeddings.token_type_embeddings.weight[0]
    norm = embeddings.LayerNorm
    input_bias = xlnet.word_embedding.weight.copy_(norm(embeddings.word_embeddings.weight + offsets))

    for source, layer in zip((bert.encoder if is_bert else bert.transformer).layer, xlnet.layer, strict=True):
        query, key, value, output, *unchanged = map(source.get_submodule, PARTS[bert.config.model_type].split())
        attention, ff = layer.rel_attn, layer.ff
        for own, theirs in zip((attention.layer_norm, ff.layer_1, ff.layer_2, ff.layer_norm), unchanged, strict=True):
            own.load_state_dict(theirs.state_dict())

        # XLNet's four projections have no bias, so each bias needs another place.
        # The output's is added to the layer's input, and reaches the sum by the residual connection. The norm after
        # that sum ignores a constant, and the constant 0.1 keeps the divisor below away from zero.
        shift = output.bias + 0.1
        input_bias += shift
        # The input x comes from a norm, so sum(x / norm.weight) is the same for all tokens. Then `x @ unit` is
        # always 1, and can carry the value's bias.
        unit = 1 / (norm.weight * ((norm.bias + shift) / norm.weight).sum())
        value_weight = value.weight + torch.outer(value.bias - value.weight @ shift, unit)
        # The query's bias is XLNet's `r_w_bias`. The key's adds the same to all of a query's scores, so it can go.
        attention.r_w_bias.copy_((query.bias - query.weight @ shift).view_as(attention.r_w_bias))
        for name, weight in {"q": query.weight.T, "k": key.weight.T, "v": value_weight.T, "o": output.weight}.items():
            getattr(attention, name).copy_(weight.reshape(attention.q.shape))

        # Positions and segments start without effect. The noise lets `r` learn patterns that ignore the content.
        attention.r.zero_()
        attention.seg_embed.zero_()
        attention.r_r_bias.copy_(attention.r_w_bias + 0.5 * torch.randn_like(attention.r_w_bias))
        attention.r_s_bias.copy_(attention.r_r_bias)
        norm, input_bias = unchanged[-1], ff.layer_norm.bias


def copy_model(name: str, tokenizer: Any, length: int) -> tuple[PreTrainedModel, PreTrainedModel]:
    """The original, and an XLNet with its weights."""
    source = AutoConfig.from_pretrained(name)
    if source.model_type not in PARTS:
        raise SystemExit(f"{name} is a {source.model_type} model. Only BERT and DistilBERT can be copied.")
    if not 8 <= length <= source.max_position_embeddings:
        raise SystemExit(f"--max-length must be from 8 to {source.max_position_embeddings} for {name}.")
    is_bert = source.model_type == "bert"
    head = next((head for head in HEADS if (source.architectures or [""])[0].endswith(head)), "")
    loader = getattr(transformers, f"AutoModel{head}")
    original = loader.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    config = xl.XLNetConfig(
        vocab_size=source.vocab_size,
        d_model=source.hidden_size,
        n_layer=source.num_hidden_layers,
        n_head=source.num_attention_heads,
        d_inner=source.intermediate_size if is_bert else source.hidden_dim,
        ff_activation=source.hidden_act if is_bert else source.activation,
        layer_norm_eps=original.base_model.embeddings.LayerNorm.eps,
        clamp_len=length // 2,  # Greater distances are too rare in training to be learned one by one.
        mem_len=None,
        summary_type="first",
        summary_activation="tanh" if is_bert else "relu",
        id2label=source.id2label,
        label2id=source.label2id,
        problem_type=source.problem_type,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.cls_token_id,
        eos_token_id=tokenizer.sep_token_id,
    )
    xlnet = HEADS.get(head, xl.XLNetModel)(config)
    copy_body(original.base_model, xlnet.base_model, tokenizer.cls_token_id, length)
    if head == "ForSequenceClassification":
        pooler = original.bert.pooler.dense if is_bert else original.pre_classifier
        xlnet.sequence_summary.summary.load_state_dict(pooler.state_dict())
        xlnet.logits_proj.load_state_dict(original.classifier.state_dict())
    elif head == "ForTokenClassification":
        xlnet.classifier.load_state_dict(original.classifier.state_dict())
    elif head == "ForQuestionAnswering":
        xlnet.qa_outputs.load_state_dict(original.qa_outputs.state_dict())
    return original.eval(), xlnet.eval()  # Dropout stays off: it would only add noise to the imitation.


def imitation_loss(bert: Any, xlnet: xl.XLNetModel, batch: BatchEncoding) -> Tensor:
    """How far XLNet's attention maps and hidden states are from the original's, at the real tokens."""
    wanted = {"output_attentions": True, "output_hidden_states": True}
    known = {name: ids for name, ids in batch.items() if name != "token_type_ids" or bert.config.model_type == "bert"}
    with torch.no_grad():
        target = bert(**known, **wanted)
    ours, real = xlnet(**batch, **wanted, use_mems=False), batch["attention_mask"].bool()

    def distance(states: Tensor, goal: Tensor, centred: bool) -> Tensor:
        error = (states - goal)[real]
        return (error - error.mean(0) if centred else error).square().mean() / goal[real].var(0).mean()

    maps = [
        -(goal * (weights + 1e-9).log()).sum(-1).mean(1)[real].mean()
        for weights, goal in zip(ours.attentions, target.attentions, strict=True)
    ]
    # Between layers, XLNet's states are shifted by the next layer's output bias. Centring removes that shift.
    layers = [
        distance(*pair, centred=True) for pair in zip(ours.hidden_states[1:], target.hidden_states[1:], strict=True)
    ]
    last = distance(ours.last_hidden_state, target.last_hidden_state, centred=False)
    return torch.stack(maps).mean() + torch.stack(layers).mean() + last


def learn_positions(bert: Any, xlnet: xl.XLNetModel, batches: Iterator[BatchEncoding], steps: int) -> None:
    """Train the new weights fast, and let the copied ones adapt slowly. The word embeddings stay as they are."""
    rates = {"r": 0.8 / xlnet.config.d_model, "r_r_bias": 3e-3, "r_s_bias": 3e-3, "seg_embed": 3e-3}
    xlnet.word_embedding.requires_grad_(False)
    groups = [
        {"params": [weight], "lr": rates.get(name.rpartition(".")[2], 1e-4)}
        for name, weight in xlnet.layer.named_parameters()
    ]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for step, batch in enumerate(batches, start=1):
        loss = imitation_loss(bert, xlnet, batch.to(xlnet.device))
        loss.backward()
        nn.utils.clip_grad_norm_(xlnet.layer.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step == 1 or step % 25 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a BERT or DistilBERT: a folder, or a name on the Hub")
    parser.add_argument(
        "--train-file",
        type=Path,
        nargs="+",
        required=True,
        help="text like that which the model will read: lines, .csv, .tsv, .jsonl or SQuAD's .json, also as .gz",
    )
    parser.add_argument("--output-dir", type=Path, required=True, help="a new or empty folder")
    parser.add_argument(
        "--columns",
        nargs="+",
        default=["text", "sentence", "sentence1", "sentence2"],
        help="the columns of a table that hold text; a row with two of them is a pair",
    )
    parser.add_argument("--max-length", type=int, default=256, help="the longest row in training, in tokens")
    parser.add_argument("--max-steps", type=int, default=500, help=f"each has about {TOKENS_PER_STEP} tokens")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(words)
    if arguments.output_dir.exists() and any(arguments.output_dir.iterdir()):
        parser.error(f"{arguments.output_dir} is not empty")
    examples = []
    for path in arguments.train_file:
        if not path.is_file():
            parser.error(f"there is no file {path}")
        if not (found := read_texts(path, arguments.columns)):
            parser.error(f"{path} has no text; for a table, name its text with --columns")
        examples += found

    transformers.set_seed(arguments.seed)
    inputs = ["input_ids", "token_type_ids", "attention_mask"]  # XLNet tells the texts of a pair apart by segment ids.
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, model_input_names=inputs, padding_side="right")
    original, xlnet = copy_model(arguments.model, tokenizer, arguments.max_length)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = make_batches(examples, tokenizer, arguments.max_length, arguments.max_steps)
    learn_positions(original.base_model.to(device), xlnet.base_model.to(device), batches, arguments.max_steps)
    tokenizer.backend_tokenizer.no_truncation()  # Its file would keep the length of the last call.
    tokenizer.save_pretrained(arguments.output_dir)  # First, because XLNet's config looks up the padding side there.
    xlnet.save_pretrained(arguments.output_dir)


if __name__ == "__main__":
    main()
