"""All that depends on the operating system: child processes, clocks, logging, files and caches."""
