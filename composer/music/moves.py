"""Timed moves: a number that goes from one value to another at a steady rate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Move:
  """A straight line in time, which rests at `stop` once it is over."""

  start: float
  stop: float
  from_s: float = 0.0
  over_s: float = 0.0

  def is_over(self, t_s: float) -> bool:
    return t_s >= self.from_s + self.over_s

  def at(self, t_s: float) -> float:
    return self.stop if self.is_over(t_s) else self.start + (self.stop - self.start) * max(0.0, t_s - self.from_s) / self.over_s

  def toward(self, stop: float, now_s: float, over_s: float) -> "Move":
    """A move on from where this one has come to, or this one if it already ends there."""
    return self if stop == self.stop else Move(self.at(now_s), stop, now_s, over_s)
