"""Language modelling: corpus -> streams -> `MemoryTrainer` -> perplexity."""
