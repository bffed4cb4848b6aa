"""Benchmarks a LoRA training step against PyTorch with PEFT."""
