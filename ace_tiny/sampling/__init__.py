"""The sampler loop with its schedule, solvers, guidance, noise and repainting. NumPy only: it knows no network or device."""
