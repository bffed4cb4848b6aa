"""Benchmarks the planner's decoding against transformers."""
