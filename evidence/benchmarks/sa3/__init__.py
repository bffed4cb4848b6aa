"""Benchmarks a continuation of Stable Audio 3 against Stability's PyTorch code."""
