"""Keeps what a run played, and how it came about, in a folder: one log, the audio in FLAC segments, and the latents."""
