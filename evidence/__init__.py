"""Measures and checks ace-tiny: numerical gates, benchmarks, soak tests, replays, and the reports on them."""

__all__: list[str] = []
