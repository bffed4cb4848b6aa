"""The limits on clients that hold a connection open."""

import asyncio

from ace_tiny.server import parsing
from ace_tiny.server.routes import LogStream
from ace_tiny.web.address import ListenAddress
from ace_tiny.web.app import guarded_app
from tests.web import connected


def served(handler):
  app = guarded_app(ListenAddress(0), 100)
  app.router.add_route("*", "/", handler)
  return connected(app)


def test_an_upload_that_stands_still_is_refused(monkeypatch, tmp_path):
  monkeypatch.setattr(parsing, "IDLE_S", 0.1)

  async def body():
    yield b"{"
    await asyncio.Event().wait()

  async def receive(request):
    await parsing.receive(request, tmp_path)

  async def upload():
    async with served(receive) as (url, session), session.post(url, data=body()) as answer:
      return answer.status, (await answer.json())["error"]

  assert asyncio.run(upload()) == (408, "The upload stood still for 0.1 s. Send it again.")


def test_the_log_has_32_readers():
  async def read():
    async with served(LogStream().stream) as (url, session):
      return [reader.status for reader in [await session.get(url) for _ in range(33)]]

  assert asyncio.run(read()) == [200] * 32 + [503]
