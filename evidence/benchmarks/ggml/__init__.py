"""Benchmarks a whole track against acestep.cpp, on the same GGUF files."""
