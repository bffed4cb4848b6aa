"""The live servers' client of the daemon."""

import asyncio

from ace_tiny.errors import Failure
from ace_tiny.system.clock import awake_s
from composer.protocol.control import Answer, Command, Reply, find_reply
from composer.protocol.sockets import Peer

TIMEOUT_S = 5.0
POLL_EVERY_S = 0.002


class AsyncClient:
  """An asyncio client, which sends one command at a time, in the order in which they came."""

  def __init__(self) -> None:
    self.address: str | None = None  # until the daemon listens
    self._lock = asyncio.Lock()

  async def call(self, command: Command, kind: type[Answer]) -> Answer:
    """Returns the daemon's reply. Raises BadInput if it refuses, and Failure if it does not answer."""
    no_answer = Failure("The daemon does not answer: it is starting or ending. Try again.")
    if self.address is None:
      raise no_answer
    async with self._lock:
      link = Peer(self.address, Reply)  # A new link gets no earlier command's reply.
      deadline_s = awake_s() + TIMEOUT_S
      try:
        link.send(command)
        while awake_s() < deadline_s:
          await asyncio.sleep(POLL_EVERY_S)
          if (answer := find_reply(link.receive(), kind)) is not None:
            return answer
        raise no_answer
      finally:
        link.close(0)
