"""The process that owns the accelerator. Each request brings all that it needs, so the worker may be killed at any time."""
