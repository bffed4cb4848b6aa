"""The back ends that make the music, in the worker process. base.py says how to add one."""
