"""The process that owns the sample clock. It mixes, limits and writes the audio, and outlives the daemon and the worker."""
