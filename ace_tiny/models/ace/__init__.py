"""The networks of ACE-Step 1.5: the DiT, the VAE and the audio tokenizer."""
