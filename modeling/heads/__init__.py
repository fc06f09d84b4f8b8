"""What the heads of both models share: losses, generation and long documents."""
