"""Soak tests: long runs of the real processes, with faults injected through the back end, judged from outside."""
