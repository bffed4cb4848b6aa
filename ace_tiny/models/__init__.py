"""The networks' equations in tinygrad. Attributes spell the checkpoint's keys, and suffixes spell shapes."""
