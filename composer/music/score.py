"""Reads a score file: named states of the music, the words of its roles, its stingers, and what chooses among its states."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ace_tiny.audio.files import read_audio
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt, require_key
from ace_tiny.system.text_files import decode_text
from ace_tiny.units import Floats
from composer.music.gesture_sounds import VOICES, synthesise
from composer.music.intensity import IntensityMap, Level
from composer.music.midi_map import MidiMap, MidiTable
from composer.music.roles import AUTO, ROLES, match_name, normalize_name
from composer.music.schedule import Schedule, ScheduleEntry

SHIPPED = Path(__file__).with_name("scores")
VERSION = 1
MAX_BYTES = 1 << 20
MAX_STINGERS, MAX_STINGER_S = 64, 10
MAX_KEY_PARTS = 16  # tomllib takes memory that grows with the square of a dotted key's parts.
DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}""")
# TOML 1.0 wants a bare time as 06:30:00, and people leave out a zero or the seconds. Strings and comments are left alone.
BARE_TIME = re.compile(
  r""""{3}(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|"""
  r"'{3}(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+|"
  r"(?P<field>\bat[ \t]*+=[ \t]*+)(?P<time>\d\d?(?::\d\d){1,2}(?: ?[ap]m)?)(?![\d.:])",
  re.DOTALL | re.IGNORECASE,
)


class ScoreSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
  """The parts of a prompt that a score, a state or a command may set."""

  caption: str | None = None
  bpm: int | None = None
  key: str | None = None

  def over(self, prompt: Prompt | None) -> Prompt:
    """Returns `prompt` with these settings in place of its own."""
    require_key(self.key)
    given: dict[str, Any] = {"caption": self.caption, "bpm": self.bpm, "keyscale": self.key}
    fields = (msgspec.structs.asdict(prompt) if prompt else {}) | {name: v for name, v in given.items() if v is not None}
    if "caption" not in fields:
      raise BadInput("There is no caption. Give one in the score, or on the command line.")
    return Prompt(**fields)


class ScoreState(ScoreSettings, frozen=True):
  """A [states.NAME] table of a score file."""

  role: str = AUTO
  stinger: str | None = None


class ScoreFile(ScoreSettings, frozen=True):
  """A score file, as it is written."""

  version: int = VERSION
  title: str = ""
  start: str | None = None
  roles: dict[str, str] = {}
  stingers: dict[str, str] = {}  # a voice's name, or an audio file
  states: dict[str, ScoreState] = {}
  timezone: str | None = None
  schedule: list[ScheduleEntry] = []
  intensity: list[Level] = []
  midi: MidiTable = MidiTable()


@dataclass(frozen=True)
class MusicTarget:
  """What the listener has asked for."""

  prompt: Prompt
  role: str = AUTO
  state: str | None = None
  arrangement: tuple[str, ...] | None = None  # the roles that take turns under AUTO, if a drive has chosen them
  blend: str | None = None  # a second caption
  weight: float = 0.0  # its share of the condition
  adapter: str | None = None  # with its scale; None leaves each as the worker loaded it
  adapter_scale: float | None = None


@dataclass(frozen=True)
class Score:
  """A score with its names resolved and its stingers loaded. The lookups raise BadInput for an unknown name."""

  opening: MusicTarget
  roles: dict[str, str] = field(default_factory=ROLES.copy)
  states: dict[str, tuple[MusicTarget, str | None]] = field(default_factory=dict)  # each with its stinger
  stingers: dict[str, Floats] = field(default_factory=dict)
  title: str = ""
  schedule: Schedule | None = None
  intensity: IntensityMap = field(default_factory=IntensityMap)
  midi: MidiMap = field(default_factory=MidiMap)

  def role(self, name: str) -> str:
    return match_name("role", name, [AUTO, *self.roles])

  def state(self, name: str) -> tuple[MusicTarget, str | None]:
    return self.states[match_name("state", name, self.states)]

  def at_intensity(self, level: int, current: MusicTarget) -> tuple[MusicTarget, str | None]:
    """The target for a level of intensity, and the stinger of a state that it enters. What the level does not set is kept."""
    state = self.intensity.state(level)
    target, stinger = (current, None) if state in (None, current.state) else self.states[state or ""]
    if any(each.role for each in self.intensity.levels):
      own_role = self.states[target.state][0].role if target.state in self.states else AUTO
      target = replace(target, role=self.intensity.role(level) or own_role)
    return replace(target, prompt=self.intensity.with_layers(target.prompt, level)), stinger

  @property
  def event_names(self) -> list[str]:
    return list(self.stingers | VOICES)

  def stinger(self, name: str) -> Floats:
    name = match_name("stinger", name, self.event_names)
    return self.stingers[name] if name in self.stingers else synthesise(VOICES[name])


def shipped_scores() -> list[str]:
  return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def read_score(name: str, prompt: Prompt | None, roles: dict[str, str]) -> Score:
  """Reads a score file, or a shipped score by its name. `prompt` and `roles` give what it leaves out."""
  path = SHIPPED / f"{name.lower()}.toml" if name.lower() in shipped_scores() and not Path(name).is_file() else Path(name)
  try:
    with path.open("rb") as file:
      if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise BadInput(f"It is over {MAX_BYTES >> 20} MB. Name a score file.")
    if not (text := decode_text(content)).strip():
      raise BadInput("It is empty. The fields are in docs/how-to/steer.md.")
    if DEEP_KEY.search(text):
      raise BadInput(f"It has a dotted name of more than {MAX_KEY_PARTS} parts. The fields are in docs/how-to/steer.md.")
    text = BARE_TIME.sub(lambda match: f'{match["field"]}"{match["time"]}"' if match["time"] else match[0], text)
    return _resolve(msgspec.toml.decode(text, type=ScoreFile, strict=False), path.parent, prompt, roles)
  except OSError as error:
    raise BadInput(f"Cannot read the score {name}: {error.strerror}. Name a file, or {', '.join(shipped_scores())}.") from error
  except UnicodeError as error:
    raise BadInput(f"The score {path} is not text. Check that it is the right file, and save it as UTF-8.") from error
  except (msgspec.DecodeError, ValueError, RecursionError) as error:
    raise BadInput(f"The score {path} is not valid: {error}. The fields are in docs/how-to/steer.md.") from error
  except BadInput as error:
    raise BadInput(f"In the score {path}: {error}") from error


def _resolve(file: ScoreFile, folder: Path, prompt: Prompt | None, roles: dict[str, str]) -> Score:
  """Looks up every name and reads every sound now, so that nothing can fail in mid-play."""
  if file.version != VERSION:
    raise BadInput(f"Its version is {file.version}, and this reads {VERSION}. Upgrade ace-tiny.")
  if len(file.stingers) > MAX_STINGERS:
    raise BadInput(f"It has {len(file.stingers)} stingers. Keep at most {MAX_STINGERS}.")
  for kind, names in (("roles", [AUTO, *file.roles]), ("stingers", file.stingers), ("states", file.states)):
    if len({normalize_name(name) for name in names}) < len(names):
      raise BadInput(f"Two of the {kind} {', '.join(names)} differ only in case or spacing. Rename one.")

  roles = roles | {normalize_name(name): words for name, words in file.roles.items()}
  stingers = {
    name: synthesise(VOICES[normalize_name(sound)])
    if normalize_name(sound) in VOICES
    else read_audio(folder / sound, max_s=MAX_STINGER_S)
    for name, sound in file.stingers.items()
  }

  states = {}
  for name, state in file.states.items():
    shared = ScoreSettings(caption=state.caption or file.caption, bpm=file.bpm, key=file.key).over(prompt)
    target = MusicTarget(state.over(shared), match_name("role", state.role, [AUTO, *roles]), name)
    states[name] = target, state.stinger and match_name("stinger", state.stinger, list(stingers | VOICES))

  start = file.start or next(iter(states), None)
  opening = states[match_name("state", start, states)][0] if start else MusicTarget(file.over(prompt))
  return Score(
    opening,
    roles,
    states,
    stingers,
    title=file.title,
    schedule=Schedule.of(file.schedule, file.timezone, states) if file.schedule else None,
    intensity=IntensityMap.of(file.intensity, states, roles),
    midi=MidiMap.of(file.midi, states, stingers | VOICES),
  )
