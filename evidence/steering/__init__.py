"""Measures, in the samples of a paced `play`, how soon steering is heard and how evenly a blend moves."""
