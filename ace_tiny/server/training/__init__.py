"""The Training tab of `ace-tiny serve`: sets of songs, the runs that train on them, and the process that does the work."""
