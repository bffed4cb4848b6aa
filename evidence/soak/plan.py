"""What a soak plays, and the seeded schedules of faults that it meets."""

import itertools
import random
from typing import get_args

import msgspec

from ace_tiny.errors import BadInput
from composer.backends.base import BackendSpec
from composer.daemon.clocks import ASSUMED_RTF
from composer.worker.service import Deadlines
from evidence.soak.faulty_backend import WARM_UP, Fault

CAPTION = "warm synthwave, steady drums, night drive"
SECTION_S = 28.0
SECTIONS_PER_FAULT = 8
FATAL: tuple[Fault, ...] = ("crash", "hang", "freeze")
SPOILING: tuple[Fault, ...] = tuple(fault for fault in get_args(Fault) if fault not in FATAL)
REJECTED: tuple[Fault, ...] = ("nan", "nan-state", "silence", "gap", "short")
STRUCK_SHARE = 0.9  # of a run. Loops take the place of sections, so its last requests may never be made.
FAULTS_PER_FATAL = 20  # Each of these costs a deadline and a new worker, in real time.


class SoakPlan(msgspec.Struct, frozen=True, kw_only=True):
  """The settings of one soak."""

  backend: BackendSpec
  seconds: float
  seed: int = 0
  faults: dict[int, list[Fault]] = {}
  realtime: bool = False
  steer: bool = False
  assumed_rtf: float = ASSUMED_RTF
  deadlines: Deadlines = Deadlines()
  patience_s: float = 1800.0  # A run that stands still for this long is ended, and fails.


def seeded_faults(seconds: float, seed: int) -> dict[int, list[Fault]]:
  """Every kind, as far as the run has room, on requests that it is sure to make.

  Those that end the worker fall in the first half: a new worker starts with fresh memory, which would hide a leak.
  """
  rng = random.Random(seed)
  requests = int(seconds / SECTION_S)
  count = min(max(len(FATAL) + len(SPOILING), requests // SECTIONS_PER_FAULT), requests * 2 // 3)
  fatal_count = min(max(len(FATAL), count // FAULTS_PER_FATAL), (count + 1) // 2)
  fatal = rng.sample(range(1, (requests + 1) // 2 + 1), fatal_count)
  spoiling = rng.sample([serial for serial in range(1, requests + 1) if serial not in fatal], count - fatal_count)
  struck = [*zip(fatal, itertools.cycle(FATAL)), *zip(spoiling, itertools.cycle(SPOILING))]
  return {WARM_UP: ["crash", "freeze"], **{serial: [kind] for serial, kind in struck}}


def steady_faults(seconds: float, every_s: float, seed: int) -> dict[int, list[Fault]]:
  """One for each `every_s` of the run, spread evenly, and at most one to a request. One in three ends the worker.

  The opening is spared: until a section has been timed, a hang is waited out for minutes.
  """
  rng = random.Random(seed)
  count = round(seconds / every_s)
  fatal, spoiling = (itertools.cycle(rng.sample(kinds, len(kinds))) for kinds in (FATAL, SPOILING))
  kinds = [next(spoiling if turn % 3 else fatal) for turn in range(count)]
  requests = int(STRUCK_SHARE * seconds / SECTION_S) + sum(kind in REJECTED for kind in kinds)  # A rejection brings another.
  if count > requests:
    raise BadInput(f"{seconds:g} s have room for about {requests} faults, and not {count}. Give --fault-every more seconds.")
  return {2 + (2 * turn + 1) * requests // (2 * count): [kind] for turn, kind in enumerate(kinds)}
