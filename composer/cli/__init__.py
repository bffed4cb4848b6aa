"""The commands that play, prepare and steer music, serve a worker, and list a drive's events."""
