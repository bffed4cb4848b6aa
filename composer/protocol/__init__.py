"""The messages between the client, the daemon, the worker and the renderer, and the ZeroMQ sockets that carry them.

A message's class name, in lower case, is its tag on the wire, and its field names are the keys: see docs/reference/protocol.md.
"""
