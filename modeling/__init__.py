"""Transformer-XL and XLNet. These files import only torch, transformers and each other, so they can ship to the Hub.

Axes: B batch, T segment, M memory, K keys (M + T), Q queries, P predicted positions, R distances,
H heads, D head width, C model width, V vocabulary, G reading directions (two with `bi_data`, else one).
"""
