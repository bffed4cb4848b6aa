"""The recipe of `--model pocket`: a generator of music, a constructed VAE, and the training of the other networks."""
