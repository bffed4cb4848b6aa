"""The tuned path for processors: C kernels over packed weights, on every core."""
