"""Finds, downloads, validates, reads and writes model weights and adapters. Nothing here imports tinygrad.

A file format is a `*_reader.py` that implements `tensors.WeightStore` and is chosen in `checkpoint.NetworkWeights`, and perhaps a
`*_writer.py`. The formats of adapters are all in `adapters.py`.
"""
