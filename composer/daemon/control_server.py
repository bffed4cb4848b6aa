"""Serves the control socket from a thread of its own, so that `status` is answered however busy the daemon is."""

import queue
import threading
from collections import deque

from composer.protocol.control import Ask, Command, Reply, Status
from composer.protocol.sockets import BATCH_MESSAGES, Server, Wakeup


class ControlThread:
  """Answers `Ask` with the `status` that was last published, and passes all other commands to the daemon's loop."""

  def __init__(self, server: Server):
    self.status = Status()
    self.arrival = Wakeup()  # set when there are commands
    self._server = server
    self._wakeup = Wakeup()  # set when there are replies, and to close
    self._closing = False
    self._commands: deque[Command] = deque()
    self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
    self._thread = threading.Thread(target=self._serve, daemon=True)
    self._thread.start()

  @property
  def waiting(self) -> int:
    """How many commands are waiting."""
    return len(self._commands)

  def next_command(self) -> Command:
    """The one that has waited longest. Each needs its `reply`, in order."""
    return self._commands.popleft()

  def reply(self, reply: Reply) -> None:
    self._replies.put(reply)
    self._wakeup.set()

  def close(self) -> None:
    self._closing = True
    self._wakeup.set()
    self._thread.join()
    self._wakeup.close()
    self.arrival.close()

  def _serve(self) -> None:
    waiting: deque[bytes] = deque()  # the sender of each command that has no reply yet
    closing = False
    while not closing:
      sockets = [self._server.socket] if len(waiting) < BATCH_MESSAGES else []
      woken = self._wakeup.wait(sockets, 1.0)
      closing = self._closing  # Read before the replies are sent, so that the last ones go out.
      while not self._replies.empty():
        self._server.send(waiting.popleft(), self._replies.get())
      for peer, command in self._server.receive() if self._server.socket in woken else ():
        if isinstance(command, Ask) and peer not in waiting:  # One peer's replies keep the order of its commands.
          self._server.send(peer, self.status)
        else:
          waiting.append(peer)
          self._commands.append(command)
          self.arrival.set()
