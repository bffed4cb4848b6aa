"""Drive sources: one module for each log format, and one for live feeds.

A new file format is a module here that yields `Reading`s, or returns `ColumnData` to have its units inferred, and a case in
`log_files`. A new live feed is a case in `live.open_live`.
"""
