"""Puts a running `play` on the network: its audio streams, its web page, and steering by HTTP and OSC."""
