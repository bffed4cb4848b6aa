"""One request, with the fields of acestep.cpp's JSON. As there, 0, "" and a seed of -1 leave a choice open."""

import difflib
import math
import re
from collections.abc import Iterable
from itertools import pairwise
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import force_setattr

from ace_tiny.audio.formats import MP3_DEFAULT_KBPS, MPEG_1_KBPS
from ace_tiny.errors import BadInput
from ace_tiny.lyric_files import without_timing
from ace_tiny.prompt import (
  BPM_RANGE,
  INSTRUMENTAL,
  Prompt,
  StemPrompt,
  plain_hint,
  require_key,
  require_text,
  require_time_signature,
)
from ace_tiny.sampling.sampler import MAX_STEPS, DcwMode
from ace_tiny.sampling.solvers import SolverName
from ace_tiny.units import frames_in

TaskType = Literal["", "text2music", "cover", "cover-nofsq", "repaint", "lego", "extract", "complete"]

STEM_TASKS = ("lego", "extract", "complete")
MAX_DURATION_S = 600
MAX_BATCH = 64
MAX_EARLIER_RETAKES = 100
MAX_SEED = 2**63 - 1
CODE_RATE = 5
CODEBOOK_SIZE = 64_000
MIN_EXTENSION_S = 0.1

# The command line's words for some fields, which a request takes too.
FLAG_NAMES = {"key": "keyscale", "language": "vocal_language", "time_signature": "timesignature", "task": "task_type"}

# The range of each field, when it is not at its default.
RANGES: dict[str, tuple[float, float]] = {
  "bpm": BPM_RANGE,
  "duration": (0, MAX_DURATION_S),
  "seed": (0, MAX_SEED),
  "synth_batch_size": (1, MAX_BATCH),
  "retake_variance": (0, 1),
  "retake_seed": (0, MAX_SEED),
  "audio_cover_strength": (0, 1),
  "cover_noise_strength": (0, 1),
  "repainting_start": (-MAX_DURATION_S, MAX_DURATION_S),
  "repainting_end": (-MAX_DURATION_S, MAX_DURATION_S),
  "repaint_strength": (0, 1),
  "extend": (-MAX_DURATION_S, MAX_DURATION_S),
  "inference_steps": (1, MAX_STEPS),
  "guidance_scale": (0, 100),
  "shift": (0.01, 100),
  "stork_substeps": (1, 1000),
  "dcw_scaler": (0, 1),
  "dcw_high_scaler": (0, 1),
  "latent_shift": (-10, 10),
  "latent_rescale": (0, 10),
  "lm_seed": (0, MAX_SEED),
  "lm_batch_size": (1, MAX_BATCH),
  "lm_temperature": (0, 10),
  "lm_cfg_scale": (0, 100),
  "lm_top_p": (0, 1),
  "lm_top_k": (0, 1_000_000),
  "adapter_scale": (-100, 100),
  "peak_clip": (0, 999),
}


class _TakesFlagNames(msgspec.StructMeta):
  """Lets `Request(key=…)` stand for `keyscale`, and so on. A Struct cannot have an `__init__` of its own."""

  if not TYPE_CHECKING:  # A checker would take this signature in place of the fields.

    def __call__(cls, *args: Any, **fields: Any) -> Any:
      for word in FLAG_NAMES.keys() & fields.keys():
        name, value = FLAG_NAMES[word], fields.pop(word)
        if isinstance(value, str | int) and word != "task":
          value = plain_hint(str(value), word == "key")
        if fields.setdefault(name, value) != value:
          raise BadInput(f"`{word}` is another spelling of `{name}`, and the two disagree. Keep one.")
      return super().__call__(*args, **fields)


class Request(msgspec.Struct, frozen=True, omit_defaults=True, metaclass=_TakesFlagNames):
  """What to generate. A value out of range raises BadInput."""

  caption: str = ""
  lyrics: str = ""  # Empty is an instrumental, except to the planner, which then writes some.
  bpm: int = 0
  duration: float = 0
  keyscale: str = ""
  timesignature: str = ""
  vocal_language: str = ""
  seed: int = -1
  synth_batch_size: int = 1
  retake_variance: float = 0  # 0 is the take of `seed`, and 1 that of `retake_seed`.
  retake_seed: int = -1
  earlier_retakes: str = ""  # those that led from `seed` to the take that this one varies, as "SEED:VARIANCE, …"

  task_type: TaskType = ""  # Left open, it is text2music; or with a source, repaint if there is a region and else cover.
  track: str = ""
  audio_codes: str = ""
  audio_cover_strength: float = 1
  cover_noise_strength: float = 0
  repainting_start: float = 0
  repainting_end: float = -1
  repaint_strength: float = 0.5
  extend: float = 0  # seconds to add after the source, or if negative before it

  inference_steps: int = 0
  guidance_scale: float = 0
  shift: float = 0
  custom_timesteps: str = ""
  solver: Literal["", SolverName] = ""
  stork_substeps: int = 10
  dcw_mode: DcwMode = "low"
  dcw_scaler: float = 0
  dcw_high_scaler: float = 0
  latent_shift: float = 0
  latent_rescale: float = 1

  lm_mode: Literal["generate", "inspire", "format"] = "generate"
  lm_seed: int = -1
  lm_batch_size: int = 1
  lm_temperature: float = 0.85
  lm_cfg_scale: float = 2
  lm_top_p: float = 0.9
  lm_top_k: int = 0
  lm_negative_prompt: str = ""
  use_cot_caption: bool = True

  synth_model: str = ""
  lm_model: str = ""
  vae: str = ""
  adapter: str = ""
  adapter_scale: float | None = None  # None is 1 for the request's own adapter, and else the model's scale.

  output_format: Literal["mp3", "wav16", "wav24", "wav32"] = "mp3"
  mp3_bitrate: int = MP3_DEFAULT_KBPS
  peak_clip: int | None = None  # None leaves the level as it was decoded.
  lrc: bool = False  # whether the lyrics, with the time of each line, are written too

  if TYPE_CHECKING:  # FLAG_NAMES
    key: str = ""
    language: str = ""
    time_signature: str = ""
    task: TaskType = ""
  else:
    key, language, time_signature, task = (property(attrgetter(name)) for name in FLAG_NAMES.values())

  def __post_init__(self) -> None:
    for field in FIELDS.values():
      if (value := getattr(self, field.name)) != field.default or isinstance(value, bool):
        _require_valid(field, value)
    if self.duration and not frames_in(self.duration):
      raise BadInput(f"`duration` is {self.duration:g}, which rounds to nothing. Ask for at least 0.1 s.")
    if 0 < abs(self.extend) < MIN_EXTENSION_S:
      raise BadInput(f"`extend` is {self.extend:g}, which rounds to nothing. Ask for at least {MIN_EXTENSION_S} s.")
    if self.mp3_bitrate not in MPEG_1_KBPS:
      close = min(MPEG_1_KBPS, key=lambda rate: abs(rate - self.mp3_bitrate))
      raise BadInput(f"`mp3_bitrate` is {self.mp3_bitrate}, which MP3 does not have. The nearest is {close}.")
    require_key(self.keyscale)
    require_time_signature(self.timesignature)
    self.codes()
    self.timesteps()
    self.retakes()
    force_setattr(self, "lyrics", without_timing(self.lyrics))

  def prompt(self) -> Prompt:
    kind = StemPrompt if self.task_type in STEM_TASKS else Prompt
    lyrics = self.lyrics if self.lyrics.strip() else INSTRUMENTAL
    language = self.vocal_language or "unknown"
    return kind(self.caption, lyrics, language, self.bpm or None, self.keyscale or None, self.timesignature or None)

  def tracks(self) -> list[str]:
    """The stems that `track` names."""
    return [name.strip().lower().replace(" ", "_") for name in re.split("[|,;]", self.track) if name.strip()]

  def codes(self) -> list[int]:
    """`audio_codes` as numbers. It may hold a list of them, or the planner's own tokens."""
    words = _words(re.sub(r"<\|audio_code_(\d+)\|>", r"\1,", self.audio_codes))
    if wrong := [word for word in words if not re.fullmatch("[0-9]{1,5}", word) or int(word) >= CODEBOOK_SIZE]:
      raise BadInput(f"`audio_codes` holds {wrong[0]!r:.40}. Give whole numbers from 0 to {CODEBOOK_SIZE - 1}, between commas.")
    if len(words) > MAX_DURATION_S * CODE_RATE:
      raise BadInput(f"`audio_codes` lasts {len(words) / CODE_RATE:g} s, and the limit is {MAX_DURATION_S} s. Cut it shorter.")
    return [int(word) for word in words]

  def retakes(self) -> tuple[tuple[int, float], ...]:
    """The seed and variance of each of `earlier_retakes`, and then of its own if it is a retake."""
    if len(words := _words(self.earlier_retakes)) > MAX_EARLIER_RETAKES:
      raise BadInput(f"`earlier_retakes` has {len(words)}, and the limit is {MAX_EARLIER_RETAKES}. Vary an earlier take.")
    retakes = []
    for word in words:
      found = re.fullmatch(r"([0-9]{1,19}):([0-9]*\.?[0-9]+(?:e-[0-9]+)?)", word[:100])
      if not found or int(found[1]) > MAX_SEED or float(found[2]) > 1:
        raise BadInput(f'`earlier_retakes` holds {word!r:.40}. Give each one\'s seed and variance, as in "41:0.3, 7:0.1".')
      retakes.append((int(found[1]), float(found[2])))
    return (*retakes, (self.retake_seed, self.retake_variance)) if self.retake_variance else tuple(retakes)

  def timesteps(self) -> list[float]:
    """The time at which each custom step starts, and then 0, which takes the place of the last entry."""
    if not (words := _words(self.custom_timesteps)):
      return []
    try:
      times = [float(word) for word in words]
    except ValueError:
      times = []
    if not 2 <= len(times) <= MAX_STEPS + 1 or not all(1 >= t > after >= 0 for t, after in pairwise(times)):
      raise BadInput(
        f"`custom_timesteps` is {self.custom_timesteps!r:.60}. Give 2 to {MAX_STEPS + 1} times that fall within 1 to 0, "
        'such as "1,0.75,0.4,0".'
      )
    return [*times[:-1], 0.0]


FIELDS = {field.name: field for field in msgspec.structs.fields(Request)}


def nearest(word: str, choices: Iterable[str]) -> str:
  """The choice that is spelt most like `word`."""
  return difflib.get_close_matches(word[:100], list(choices), n=1, cutoff=0)[0]


def _words(text: str) -> list[str]:
  return re.findall(r"[^\s,;]+", text)


def _require_valid(field: msgspec.structs.FieldInfo, value: object) -> None:
  name = field.name
  if get_origin(field.type) is Literal:
    choices = [choice for choice in get_args(field.type) if choice]
    if value not in choices:
      raise BadInput(f"`{name}` is {value!r:.40}. The nearest is {nearest(str(value), choices)}, out of {', '.join(choices)}.")
    return

  kind = float if field.type == float | None else field.type
  kinds = (int, float) if kind is float else kind
  if not isinstance(value, kinds) or isinstance(value, bool) != (kind is bool):
    wanted = {str: "text", bool: "true or false", float: "a number"}.get(kind, "a whole number")
    raise BadInput(f"`{name}` is {value!r:.40}. It must be {wanted}.")

  if isinstance(value, str):
    require_text(name, value)
  elif name in RANGES and isinstance(value, int | float) and not RANGES[name][0] <= value <= RANGES[name][1]:
    low, high = RANGES[name]
    span = f"above 0, up to {high} s" if name == "duration" else f"{low} to {high}"
    close = high if value > high else 0.1 if name == "duration" else low
    cure = "Give a finite number." if isinstance(value, float) and math.isnan(value) else f"The nearest is {close}."
    if value == -1:  # Other programs, and early versions of acestep.cpp, mean "not set" by it.
      cure += " To leave it open, leave the field out."
    raise BadInput(f"`{name}` is {value!r:.40}, and its range is {span}. {cure}")
