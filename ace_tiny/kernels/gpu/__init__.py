"""The tuned GPU kernels, for the tensor cores of NVIDIA, AMD and Apple, from one source in tinygrad UOps."""
