"""Moved."""

from evidence.soak.loopback import stall  # noqa: F401
