"""Writes a score's bank as a folder for a game engine: loops, transitions, stingers, and a manifest that describes them."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from ace_tiny.audio.levels import limited
from ace_tiny.audio.loop_wav import loop_wav
from ace_tiny.errors import BadInput
from ace_tiny.progress import Progress
from ace_tiny.system.files import writing
from ace_tiny.units import SAMPLE_RATE
from composer.bank.growth import target_name
from composer.bank.loops import Loop, loops_of, transition
from composer.bank.store import Bank
from composer.music.score import MusicTarget

MANIFEST = "manifest.json"
MAX_STATES = 24  # There is a transition for each pair.
MAX_NAME_CHARACTERS = 40


class LoopEntry(msgspec.Struct, frozen=True):
  """A file that repeats its first `samples`, which are all of it but for Godot's one more."""

  file: str
  samples: int
  bpm: float  # at which it is exactly `bars` long
  beats_per_bar: int
  bars: int
  bar_samples: tuple[int, ...]  # where each was found, which in music that is not played to a click is not quite even
  has_beat: bool
  key: str | None  # as detected


class StateEntry(msgspec.Struct, frozen=True):
  """A state of the score. Transitions lead into the first of its loops."""

  caption: str
  loops: list[LoopEntry]
  stinger: str | None  # a file to play over the music as the state is entered


class TransitionEntry(msgspec.Struct, frozen=True):
  """A file of one bar. It starts on a bar of one state, and the other's first loop starts on the sample after its last."""

  source: str = msgspec.field(name="from")
  destination: str = msgspec.field(name="to")
  file: str
  samples: int


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
  """What an export holds. Files are named relative to it."""

  format: Literal["ace-tiny loops"] = "ace-tiny loops"
  version: Literal[1] = 1
  sample_rate: int = SAMPLE_RATE
  start: str
  states: dict[str, StateEntry]
  transitions: list[TransitionEntry]
  stingers: dict[str, str]


def write_export(
  bank: Bank, targets: list[MusicTarget], folder: Path, *, loop_s: float, loop_count: int, for_godot: bool, progress: Progress
) -> Manifest:
  """Write the folder, the manifest last. A file that is there and differs is moved aside."""
  if len(targets) > MAX_STATES:
    raise BadInput(f"{len(targets)} states need too many transitions. Name at most {MAX_STATES} of them with --state.")
  names = [target_name(target) for target in targets]
  cure = "Compose it with `ace-tiny prepare`, and give both commands the same --score, --model, --adapter and timbre."
  if empty := [name for name, target in zip(names, targets, strict=True) if not bank.clips(target)]:
    raise BadInput(f"The bank has no music of {', '.join(empty)}. {cure}")

  def write(name: str, content: bytes) -> str:
    with writing(folder / name) as scratch:
      scratch.parent.mkdir(parents=True, exist_ok=True)
      scratch.write_bytes(content)
    return name

  score = bank.score
  stems = file_stems(names)
  cues = {name: score.state(name)[1] if score.states else None for name in names}
  stingers = {
    name: write(f"stingers/{stem}.wav", loop_wav(np.concatenate([*limited([score.stinger(name)])]), loops=False))
    for name, stem in file_stems([*score.stingers, *filter(None, cues.values())]).items()
  }

  states: dict[str, StateEntry] = {}
  first_loops: dict[str, Loop] = {}
  for name, target in zip(names, targets, strict=True):
    progress("cutting loops", len(states), len(names))
    if not (loops := loops_of(bank, target, loop_s, loop_count)):
      raise BadInput(f"The bank has too little music of {name} for a loop. {cure}")
    entries = [
      _entry(loop, write(f"loops/{stems[name]}-{number}.wav", _wav(loop, for_godot))) for number, loop in enumerate(loops, 1)
    ]
    states[name] = StateEntry(target.prompt.caption, entries, stingers.get(cues[name] or ""))
    first_loops[name] = loops[0]

  transitions = []
  for source, destination in itertools.permutations(names, 2):
    pcm = transition(first_loops[source], first_loops[destination])
    file = write(f"transitions/{stems[source]}-to-{stems[destination]}.wav", loop_wav(pcm, loops=False))
    transitions.append(TransitionEntry(source, destination, file, len(pcm)))

  manifest = Manifest(start=names[0], states=states, transitions=transitions, stingers=stingers)
  write(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")
  return manifest


def file_stems(names: Iterable[str]) -> dict[str, str]:
  """For each name, a stem that is safe in any file system and that no other has, even where case is ignored."""
  stems: dict[str, str] = {}
  for name in dict.fromkeys(names):
    stem = "_".join(re.findall(r"[^\W_]+", name.casefold()))[:MAX_NAME_CHARACTERS] or "unnamed"
    numbered = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
    stems[name] = next(each for each in numbered if each not in stems.values())
  return stems


def _wav(loop: Loop, for_godot: bool) -> bytes:
  return loop_wav(
    loop.pcm, loops=True, markers={f"bar {number}": at for number, at in enumerate(loop.bars, 1)}, for_godot=for_godot
  )


def _entry(loop: Loop, file: str) -> LoopEntry:
  key = loop.key.name if loop.key.sure else None
  return LoopEntry(file, len(loop.pcm), round(loop.bpm, 6), loop.beats_per_bar, len(loop.bars), loop.bars, loop.has_beat, key)
