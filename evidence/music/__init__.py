"""Whether a run sounds like one piece of music. docs/reference/soak.md describes the checks and their calibration."""
