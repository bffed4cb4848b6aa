"""Turns a car's sensor readings into drive events, such as a stop, a curve or an arrival.

`sources` reads log files and live feeds as `Reading`s, with the help of `columns` for tables. `detector` turns readings into
`DriveEvent`s, with one module for each family of events, and the feeds hand those to the daemon.
"""
