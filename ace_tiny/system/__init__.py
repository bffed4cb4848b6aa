"""All that depends on the operating system: child processes, signals, pipes, clocks, logging, files, locks and caches."""
