"""Gradients through the operations of `Kernels`, for frozen matrices with low-rank adapters beside them."""
