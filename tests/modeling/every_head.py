"""Every head of both models, and labels for it."""

import torch

import transformers_xl as xl

HEADS = [
    xl.TransfoXLLMHeadModel,
    xl.TransfoXLForSequenceClassification,
    xl.TransfoXLForTokenClassification,
    xl.XLNetLMHeadModel,
    xl.XLNetForSequenceClassification,
    xl.XLNetForTokenClassification,
    xl.XLNetForMultipleChoice,
    xl.XLNetForQuestionAnsweringSimple,
    xl.XLNetForQuestionAnswering,
]


def labelled(cls, inputs):
    """Add labels that depend only on each row's real tokens."""
    ids, name = inputs["input_ids"], cls.__name__
    mask = inputs.get("attention_mask", torch.ones_like(ids)).long()
    first = mask.argmax(dim=1)
    if name == "TransfoXLLMHeadModel":
        return {**inputs, "labels": ids}
    if name == "XLNetLMHeadModel":
        order = torch.ones(ids.shape[1], ids.shape[1]).triu().expand(len(ids), -1, -1)
        return {**inputs, "perm_mask": order, "input_q": mask, "labels": ids}
    if "Token" in name:
        return {**inputs, "labels": ids % 2}
    if "Question" in name:
        extra = {} if "Simple" in name else {"is_impossible": mask.sum(dim=1) % 2}
        return {**inputs, "start_positions": first, "end_positions": first + 1, **extra}
    if "Choice" in name:
        choices = {key: torch.stack([value, value], dim=1) for key, value in inputs.items()}
        choices["input_ids"][:, 1] = ids // 2
        return {**choices, "labels": mask.sum(dim=1) % 2}
    return {**inputs, "labels": mask.sum(dim=1) % 2}
