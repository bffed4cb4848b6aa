"""Runs every command as a user would, in real processes, to check that ace-tiny works on this operating system.

It checks no speed, so a slow machine or an emulator passes too. `tools/wine` runs it under Wine.
"""
