"""Turns requests into tracks: resolves each one, builds its task's input, samples it and decodes it."""
