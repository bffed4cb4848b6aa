"""The accelerator: which one, at what precision, and the kernels that run on it."""
