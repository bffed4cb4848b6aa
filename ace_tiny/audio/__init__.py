"""Reading and writing audio and latent files, resampling, and levels. Start with `files`."""
