"""What every training job shares: its model, its checkpoints and its output folder."""
