"""Whether a run sounds like one piece of music. docs/soak.md describes the checks, and the songs that calibrate them."""
