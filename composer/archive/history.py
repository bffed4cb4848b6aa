"""The events of a run that is over."""

import bisect
import functools
from dataclasses import dataclass
from typing import TypeVar

from composer.daemon.events import Event, Heard, Judged
from composer.daemon.summary import Summary
from composer.protocol.control import Status
from composer.protocol.renderer import Position

Kind = TypeVar("Kind", bound=Event)


@dataclass(frozen=True, kw_only=True)
class History:
  events: list[Event]

  def of(self, kind: type[Kind]) -> list[Kind]:
    return [event for event in self.events if isinstance(event, kind)]

  @functools.cached_property
  def status(self) -> Status:
    """As `play` reported it, or would have when it was cut off."""
    return Summary.of(self.events).status()

  @property
  def failed(self) -> list[str]:
    """The checks that a soak or a replay failed, and what the run itself found wrong that none of them has judged."""
    checks = {str(check.get("name")): check.get("status") for judged in self.of(Judged)[-1:] for check in judged.checks}
    return [name for name, status in (dict.fromkeys(self.status.failed, "failed") | checks).items() if status == "failed"]

  @functools.cached_property
  def positions(self) -> list[Position]:
    return [Position(), *(heard.position for heard in self.of(Heard))]

  def output_sample(self, timeline_sample: int) -> int:
    """When it was first played. Each fallback loop puts the output further ahead of the timeline."""
    before = self.positions[bisect.bisect_right(self.positions, timeline_sample, key=lambda position: position.committed) - 1]
    return timeline_sample + before.played - before.head
