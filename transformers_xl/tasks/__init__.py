"""Fine-tuning: examples -> features -> Trainer -> metrics and predictions."""
