"""The tuned CPU kernels: C files in source/, compiled on first use and run on every core over packed weights."""
