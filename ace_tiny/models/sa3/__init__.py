"""Stable Audio 3: the T5Gemma text encoder, the DiT and the SAME autoencoder."""
