"""The jobs' options, and the presets."""
