"""An application on a free port of loopback, with a client."""

import contextlib

import aiohttp

from ace_tiny.web.address import ListenAddress
from ace_tiny.web.app import start


@contextlib.asynccontextmanager
async def connected(app):
  """The URL, and a session that may hold any number of connections."""
  runner, url = await start(app, ListenAddress(0))
  try:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
      yield url, session
  finally:
    await runner.cleanup()
