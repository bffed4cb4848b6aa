"""Measures the bank in the samples that come out: `play` on a slow worker, and the loops that `export` writes."""
