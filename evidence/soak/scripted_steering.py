"""Steers a paced run through its control socket, and notes how much had been heard as each command left."""

import contextlib

import numpy as np

from ace_tiny.errors import BadInput, Failure
from ace_tiny.units import SAMPLE_RATE, Floats
from composer import Client
from composer.protocol.control import GAIN_RANGE_DB
from evidence.soak.plan import CAPTION

ROUND_S = 15
MUTE_AT_S, CAPTION_AT_S = 2, 4  # within a round
MUTED_DB = -30.0
CAPTIONS = ("calm ambient piano, no drums", CAPTION)  # in turn, and far enough apart to be heard as different


class ScriptedSteering:
  """Mutes, unmutes and changes the caption once in each round, and measures how long a mute takes to be heard."""

  def __init__(self, control: str, seconds: float):
    self._client = Client(control)
    self._last_round = seconds // ROUND_S - 2  # The last is left to the outro.
    self._level_when_muted = 0.0
    self.gain_delays_s: list[float] = []
    self.captions: dict[str, tuple[int, float | None]] = {}  # the samples heard by then, and the delay that was promised

  def add(self, second: Floats, heard_samples: int) -> None:
    """Take the next second of output, as soon as it arrives. Any lateness of the caller counts as the daemon's."""
    number, at_s = divmod(heard_samples / SAMPLE_RATE, ROUND_S)
    if number > self._last_round:
      return
    with contextlib.suppress(BadInput, Failure):  # The run is ending, and other checks say why.
      if at_s == MUTE_AT_S:
        self._client.steer(gain_db=GAIN_RANGE_DB[0])
        self._level_when_muted = float(np.abs(second).max())
      elif at_s == MUTE_AT_S + 1:
        self._client.steer(gain_db=0.0)
        loud = np.flatnonzero(np.abs(second).max(axis=1) > self._level_when_muted * 10 ** (MUTED_DB / 20))
        self.gain_delays_s.append(int(loud.max(initial=0)) / SAMPLE_RATE)
      elif at_s == CAPTION_AT_S:
        caption = f"{CAPTIONS[int(number) % 2]}, variation {number + 1:g}"  # new each time, so that nothing is cached
        self.captions[caption] = heard_samples, self._client.steer(caption=caption).heard_in_s
