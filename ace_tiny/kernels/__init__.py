"""Runs the models' operations on a CPU or a GPU: device selection, precisions, and the plain and tuned kernels.

`plain.Kernels` defines the operations in tinygrad. `cpu/` and `gpu/` override them with tuned kernels, `autotune` checks those
on first use, `gradients/` holds their backward passes, and `internals/` all use of tinygrad's private API.
"""
