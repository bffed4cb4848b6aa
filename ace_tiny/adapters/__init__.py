"""LoRA, DoRA and LoKr adapters, merged into the DiT as it loads."""
