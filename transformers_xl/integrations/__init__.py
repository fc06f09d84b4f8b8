"""Entering both models into transformers' Auto classes and pipelines, and into PEFT."""
