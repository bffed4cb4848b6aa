"""Runs a checkpoint on a device: the encoders, the DiT under its sampler and the VAE, in shapes that are compiled once."""
