"""One self-contained HTML page for a run. Each kind of run has a reader that gives a `RunReport`, which `page` renders."""
