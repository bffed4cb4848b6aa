"""The daemon's control socket, for coroutines."""

import asyncio

from ace_tiny.errors import Failure
from ace_tiny.system.clock import awake_s
from composer.protocol.control import Answer, Command, Reply, answer_among
from composer.protocol.sockets import Peer

ANSWER_WITHIN_S = 5.0
LOOK_EVERY_S = 0.002


class DaemonClient:
  """One command at a time, in the order in which they came."""

  def __init__(self) -> None:
    self.address: str | None = None  # until the daemon listens
    self._turn = asyncio.Lock()

  async def call(self, command: Command, kind: type[Answer]) -> Answer:
    absent = Failure("The daemon does not answer: it is starting or ending. Try again.")
    if self.address is None:
      raise absent
    async with self._turn:
      link = Peer(self.address, Reply)  # A new link gets no earlier command's reply.
      give_up_s = awake_s() + ANSWER_WITHIN_S
      try:
        link.send(command)
        while awake_s() < give_up_s:
          await asyncio.sleep(LOOK_EVERY_S)
          if (answer := answer_among(link.receive(), kind)) is not None:
            return answer
        raise absent
      finally:
        link.close(0)
