"""Transformer-XL (Dai, Yang et al., 2019)."""
