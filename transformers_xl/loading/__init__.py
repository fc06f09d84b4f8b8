"""Models and tokenizers for a job: from a folder, the Hub, a preset or the caller."""
