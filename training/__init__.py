"""Corpora, streams, Trainers, tasks, metrics and presets, and the jobs that the commands run."""
