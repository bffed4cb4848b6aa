"""The log as server-sent events: its last lines, and then each new one."""

import asyncio
import contextlib
import logging
from collections import deque

from aiohttp import web

KEPT_LINES = 512
MOST_CHARACTERS = 2000
MOST_READERS = 32
LOOK_EVERY_S = 0.25


class Logs(logging.Handler):
  """Readers share the one ring, so a slow one misses lines and costs no memory."""

  def __init__(self) -> None:
    super().__init__()
    self._lines: deque[tuple[int, str]] = deque(maxlen=KEPT_LINES)
    self._written = self._readers = 0

  def emit(self, record: logging.LogRecord) -> None:
    for line in self.format(record).splitlines():
      self._written += 1
      self._lines.append((self._written, line[:MOST_CHARACTERS]))

  async def stream(self, request: web.Request) -> web.StreamResponse:
    if self._readers >= MOST_READERS:
      raise web.HTTPServiceUnavailable(text=f"The log already has {MOST_READERS} readers. Close one.")
    response, seen = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}), 0
    self._readers += 1
    try:
      await response.prepare(request)
      with contextlib.suppress(ConnectionError):
        while True:
          for number, line in list(self._lines):
            if number > seen:
              await response.write(f"data: {line}\n\n".encode(errors="replace"))
              seen = number
          await asyncio.sleep(LOOK_EVERY_S)
      return response
    finally:
      self._readers -= 1
