"""Tensor-core kernels for NVIDIA, AMD and Apple GPUs, from one source in tinygrad UOps."""
