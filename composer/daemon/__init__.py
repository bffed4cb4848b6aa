"""The daemon process, which owns the timeline and decides what is composed next.

`session` runs its loop, `scheduler` is its state machine, and `steering` carries out the commands of its clients.
"""
