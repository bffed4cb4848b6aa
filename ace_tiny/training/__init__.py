"""LoRA training on a user's own music, through the same code that generates."""
