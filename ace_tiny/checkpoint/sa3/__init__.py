"""Stable Audio 3 on disk: its names, its configs and tensors, and where they are found."""
