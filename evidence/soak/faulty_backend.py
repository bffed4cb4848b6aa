"""Wraps any back end to inject faults: crashes, hangs and spoilt sections, each at a chosen request."""

import ctypes
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import psutil

from ace_tiny.errors import Failure
from ace_tiny.system.usb_cards import DeviceHung, DeviceLost
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.backends.base import Backend, BackendSpec, Progress
from composer.protocol.worker import Compose, Hello

Fault = Literal[
  "crash",
  "hang",  # its other threads go on, and it ignores SIGTERM
  "freeze",  # nothing in the process runs
  "nan",
  "nan-state",
  "silence",
  "gap",
  "fade",
  "short",  # fewer samples than asked for
  "loud",
  "quiet",
]
CardFault = Literal[
  "timeout",  # The device reports that it has hung.
  "unplug",  # Its link drops.
  "absent",  # It is not there when the next worker starts. It is the first of WARM_UP, or follows one that ends a worker.
]
WARM_UP = 0  # in place of a request's serial number


class FaultSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
  """The faulty back end's options."""

  inner: BackendSpec
  faults: dict[int, list[Fault | CardFault]]  # by request serial, or WARM_UP; one fault each time that request is tried
  folder: str  # A file is left here for each fault that has fired, since the worker does not survive them all.

  def next_fault(self, serial: int) -> tuple[Fault | CardFault, Path] | None:
    """The first of this request's faults that has not fired, with the file that will mark it."""
    marks = (
      (fault, Path(self.folder, f"{serial}.{attempt}.{fault}")) for attempt, fault in enumerate(self.faults.get(serial, []))
    )
    return next(((fault, mark) for fault, mark in marks if not mark.exists()), None)


def with_faults(inner: BackendSpec, faults: Mapping[int, Sequence[Fault | CardFault]], folder: Path) -> BackendSpec:
  schedule = FaultSchedule(inner, {serial: list(kinds) for serial, kinds in faults.items()}, str(folder))
  return BackendSpec(__name__, inner.choice, msgspec.to_builtins(schedule, str_keys=True))


class FaultyBackend:
  """Passes each call on to another back end, with the faults of a schedule."""

  def __init__(self, inner: Backend, schedule: FaultSchedule):
    self._inner = inner
    self._schedule = schedule

  def __getattr__(self, name: str) -> object:
    return getattr(self._inner, name)

  def prepare(self, hello: Hello, progress: Progress) -> Floats | None:
    progress("loading")
    self._fire(WARM_UP)
    return self._inner.prepare(hello, progress)

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    progress("composing")
    fault = self._fire(request.serial)
    state, pcm = self._inner.compose(request, progress)
    if fault == "nan-state":
      return state * np.float32(np.nan), pcm
    return state, _spoiled(pcm, fault) if fault else pcm

  def _fire(self, serial: int) -> Fault | None:
    """Fire the next fault for this request, and return it if the process lives."""
    if not (due := self._schedule.next_fault(serial)):
      return None
    fault, mark = due
    mark.touch()
    if fault == "timeout":
      raise DeviceHung("The card hung.")
    if fault == "unplug" or fault == "absent":
      raise DeviceLost("The link to the card dropped.")
    if fault == "crash":
      psutil.Process().kill()
    while fault in ("hang", "freeze"):
      signal.signal(signal.SIGTERM, signal.SIG_IGN)
      library = ctypes.PyDLL if fault == "freeze" else ctypes.CDLL  # PyDLL keeps the GIL, as a stuck driver may.
      if sys.platform == "win32":
        library("kernel32").Sleep(-1)
      else:
        library(None).pause()
    return fault


def _spoiled(pcm: Floats, fault: Fault) -> Floats:
  if fault == "short":
    return pcm[:-1]
  end_s = len(pcm) / SAMPLE_RATE
  envelopes: dict[Fault, tuple[list[float], list[float]]] = {
    "nan": ([0, end_s / 2, end_s / 2 + 0.01, end_s / 2 + 0.02], [1, 1, np.nan, 1]),
    "silence": ([0], [0]),
    "gap": ([1, 1.1, 4, 4.1], [1, 0, 0, 1]),
    "fade": ([0.7 * end_s, 0.85 * end_s], [1, 0]),
    "loud": ([0, 2, end_s - 2, end_s], [1, 3, 3, 1]),  # From any louder, its way back would be cut off as a fade.
    "quiet": ([0, 2, end_s - 2, end_s], [1, 0.3, 0.3, 1]),
  }
  gains: Floats = np.interp(np.arange(len(pcm)) / SAMPLE_RATE, *envelopes[fault]).astype(np.float32)
  return pcm * gains[:, None]


def fetch(spec: BackendSpec) -> str | None:
  return msgspec.convert(spec.options, FaultSchedule, str_keys=True).inner.fetch()


def load(spec: BackendSpec) -> FaultyBackend:
  schedule = msgspec.convert(spec.options, FaultSchedule, str_keys=True)
  for due in filter(None, map(schedule.next_fault, schedule.faults)):
    if due[0] == "absent":
      due[1].touch()
      raise Failure("No card is connected.")
  return FaultyBackend(msgspec.structs.replace(schedule.inner, choice=spec.choice).load(), schedule)
