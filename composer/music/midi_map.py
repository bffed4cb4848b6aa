"""A score's map from MIDI notes, controllers and programs to steering commands."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Self

import msgspec

from ace_tiny.errors import BadInput
from composer.music.roles import match_name, normalize_name
from composer.protocol.control import GAIN_RANGE_DB, LOWPASS_RANGE_HZ, SteerTiming

NOTE_ON, CONTROL_CHANGE, PROGRAM_CHANGE = 0x90, 0xB0, 0xC0
MIDDLE_C, MODULATION_WHEEL, TOP = 60, 1, 127
PRESSED = 64  # A controller that serves as a switch is on from here.
FADERS = ("intensity", "gain", "lowpass")
SEMITONES = {"c": 0, "d": 2, "e": 4, "f": 5, "g": 7, "a": 9, "b": 11, "#": 1, "♯": 1, "♭": -1, "": 0}

Fields = dict[str, str | float]  # of a `Steer`


class MidiTable(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
  """The [midi] table of a score file."""

  channel: Annotated[int, msgspec.Meta(ge=1, le=16)] | None = None
  middle_c: str | None = None
  at: SteerTiming | None = None
  notes: dict[str, str | float] | None = None
  controllers: dict[str, str | float] | None = None


@dataclass(frozen=True)
class MidiMap:
  """What each note and controller does: it moves one of FADERS, or is a button that sends fixed fields."""

  notes: dict[int, str | Fields] = field(default_factory=dict)
  controllers: dict[int, str | Fields] = field(default_factory=lambda: {MODULATION_WHEEL: "intensity"})
  programs: tuple[Fields, ...] = ()
  channel: int | None = None  # from 1. None takes all

  @classmethod
  def of(cls, table: MidiTable, states: Iterable[str], stingers: Iterable[str]) -> Self:
    """Without a table of their own, the notes from middle C choose the states, and the modulation wheel is the intensity."""
    timing: Fields = {"at": table.at} if table.at else {}
    entries = {name: {"state": name} | timing for name in states}
    actions: dict[str, str | Fields] = {name: {"event": name} | timing for name in stingers}
    actions |= {name: name for name in FADERS} | entries

    def resolved(kind: str, written: dict[str, str | float]) -> dict[int, str | Fields]:
      mapped: dict[int, str | Fields] = {}
      for key, value in written.items():
        if (number := _number(kind, key, table.middle_c)) in mapped:
          raise BadInput(f"The MIDI {kind} {number} is mapped twice. Keep one.")
        if isinstance(value, str):
          mapped[number] = actions[match_name("state, fader or stinger", value, actions)]
        elif 0 <= value <= 1:
          mapped[number] = {"intensity": value} | timing
        else:
          raise BadInput(f"The MIDI {kind} {key[:40]} sets an intensity of {value:g}. Use 0 to 1.")
      return mapped

    notes = dict(enumerate(entries.values(), MIDDLE_C)) if table.notes is None else resolved("note", table.notes)
    controllers = cls().controllers if table.controllers is None else resolved("controller", table.controllers)
    return cls(dict(notes), controllers, tuple(entries.values()), table.channel)

  def fields(self, message: bytes) -> Fields | None:
    """The steering that a MIDI message asks for, if any."""
    if len(message) < 2 or self.channel not in (None, (message[0] & 0x0F) + 1):
      return None
    kind, number, value = message[0] & 0xF0, message[1], min(message[-1], TOP)
    if kind == PROGRAM_CHANGE:
      return self.programs[number] if number < len(self.programs) else None
    if kind == NOTE_ON and value:  # With no velocity it is the note's end.
      action, pressed = self.notes.get(number), True
    elif kind == CONTROL_CHANGE:
      action, pressed = self.controllers.get(number), value >= PRESSED
    else:
      return None
    return _fader(action, value / TOP) if isinstance(action, str) else action if pressed else None


def _fader(name: str, place: float) -> Fields:
  if name == "gain":  # General MIDI's curve for volume
    return {"gain_db": max(GAIN_RANGE_DB[0], 40 * math.log10(max(place, 1e-6)))}
  if name == "lowpass":
    lowest_hz, open_hz = LOWPASS_RANGE_HZ
    return {"lowpass_hz": round(lowest_hz * (open_hz / lowest_hz) ** place)}
  return {"intensity": place}


def _number(kind: str, key: str, middle_c: str | None) -> int:
  """A number, with or without CC before it, or a note's name."""
  text = "".join(key.lower().split())
  number = -1
  if match := re.fullmatch(r"(?:cc)?(\d{1,3})", text):
    number = int(match[1])
  elif kind == "note" and (match := re.fullmatch(r"([a-g])([#♯b♭]?)(-?\d)", text)):
    if (middle := normalize_name(middle_c or "")) not in ("c3", "c4", "c5"):
      raise BadInput(
        f'Programs differ on which note {key} is. Give its number, or add middle_c = "C3" (as in Live, Logic and Cubase) or "C4".'
      )
    sign = SEMITONES[match[2].replace("b", "♭")]
    number = MIDDLE_C + 12 * (int(match[3]) - int(middle[1])) + SEMITONES[match[1]] + sign
  if not 0 <= number <= TOP:
    raise BadInput(f"{key[:40]!r} is not a MIDI {kind}. Use a number from 0 to {TOP}.")
  return number
