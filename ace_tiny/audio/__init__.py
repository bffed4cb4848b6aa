"""Reading and writing audio and latent files, resampling, and levels. `files` is the way in."""
