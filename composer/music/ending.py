"""Tracks how the timeline ends: whether its outro is queued, has failed, or is no longer wanted."""

from dataclasses import dataclass

from composer.music.policy import PolicyInput
from composer.music.requests import PendingRequest
from composer.music.roles import CLOSING
from composer.music.score import MusicTarget


@dataclass
class EndingTracker:
  """The outros of a run: the final one, and those that a drive asks for as it nears its destination."""

  closed: bool = False  # The timeline's last section is final.
  outro_failed: bool = False  # A final section has been rejected, or has ended too soon.
  _drive_outro_until_frame: int = 0

  def on_rejected(self, rejected: PendingRequest) -> None:
    self.outro_failed |= rejected.plan.final and not rejected.request.opening

  def on_spliced(self, spliced: PendingRequest, *, final: bool, end_frame: int) -> None:
    """`final` is whether the section, as trimmed, ends the piece."""
    self.closed = final
    self.outro_failed |= spliced.plan.final and not final
    if spliced.target.arrangement == CLOSING:
      self._drive_outro_until_frame = end_frame
    else:
      self._drive_outro_until_frame = min(self._drive_outro_until_frame, spliced.at_frame)

  def has_unwanted_outro(self, wanted: MusicTarget, committed_frame: int) -> bool:
    """Whether a drive's outro is still to be played, though the drive has since found a new route."""
    return wanted.arrangement != CLOSING and committed_frame < self._drive_outro_until_frame

  def outro_missed(self, pending: PendingRequest | None, state: PolicyInput) -> bool:
    """Whether the outro that a `stop` asked for was rejected, or can no longer come in time."""
    if pending is None:
      return not self.closed
    return state.committed_s >= pending.at_frame * state.geometry.frame_s
