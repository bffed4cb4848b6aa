"""A back end that plays a folder of the user's own music, for `--composer files`."""

import contextlib
import functools
import itertools
import logging
import os
import re
import time
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from ace_tiny.audio.files import read_audio, read_blocks
from ace_tiny.audio.formats import INPUT_SUFFIXES
from ace_tiny.errors import BadInput
from ace_tiny.units import CHANNELS, FRAME_RATE, FRAME_SAMPLES, Floats
from composer.backends.base import GEOMETRY, Backend, BackendSpec, Progress, unguarded
from composer.music.loudness import BandPowers, lufs, moving_mean
from composer.music.roles import normalize_name
from composer.protocol.worker import Compose, Hello

MAX_TRACK_S = 1200.0  # 460 MB of PCM
TRACK_LUFS = -20.0
QUIET_LUFS = -45.0
REST_FRAMES = FRAME_RATE  # Anything quiet for this long is left out, since the daemon would refuse it as silence.
CROSSFADE_FRAMES = 6
MEASURE_SAMPLES = 1000 * FRAME_SAMPLES  # at a time
SETTLE_S = 2.0  # A file that was written more recently may still be being copied.
WORD = re.compile(r"\w+(?:-\w+)*")  # Pre-chorus is one word, and not a chorus.
MAX_NAME_WORDS, MAX_CAPTION_WORDS = 8, 1000

TrackFrame = tuple[int, int]  # a track's key, and a frame of it

log = logging.getLogger(__name__)


class LibraryTrack:
  """One decoded and levelled file. `frames` lists those of its frames that no long silence covers."""

  def __init__(self, path: Path):
    pcm = read_audio(path, max_s=MAX_TRACK_S)
    self._pcm = pcm = pcm[: len(pcm) // FRAME_SAMPLES * FRAME_SAMPLES]
    if len(pcm) < REST_FRAMES * FRAME_SAMPLES:
      raise BadInput(f"{path} is shorter than a second.")

    pieces = [BandPowers.of(pcm[start : start + MEASURE_SAMPLES]).bands for start in range(0, len(pcm), MEASURE_SAMPLES)]
    powers = BandPowers(np.concatenate(pieces))
    gain_db = min(TRACK_LUFS - powers.loudness_lufs, powers.gain_db)
    self._gain = np.float32(10 ** (gain_db / 20))

    quiet = np.pad(lufs(powers.power) + gain_db < QUIET_LUFS, REST_FRAMES, constant_values=True)
    rests = moving_mean(quiet.astype(np.float64), REST_FRAMES) > 1 - 0.5 / REST_FRAMES
    self.frames = np.flatnonzero(moving_mean(rests.astype(np.float64), REST_FRAMES)[1:-1] == 0)
    if len(self.frames) < REST_FRAMES:
      raise BadInput(f"{path} is silent.")

  def pcm(self, start_frame: int, frames: int) -> Floats:
    return self._gain * self._pcm[start_frame * FRAME_SAMPLES : (start_frame + frames) * FRAME_SAMPLES]


class FilesBackend(Backend):
  """Plays the tracks in turn. A row of its state names a track, in two halves, and the frame of it that plays."""

  geometry = msgspec.structs.replace(unguarded(GEOMETRY), state_width=3)

  def __init__(self, folder: Path):
    self._folder = folder
    self._paths: dict[int, Path] = {}  # keyed by name, so that a row still means the same after files are added
    self._written_s: dict[int, float] = {}
    self._read_cached = functools.lru_cache(2)(self._read)
    self._scan(settle_s=0.0)

  def prepare(self, hello: Hello, progress: Progress) -> None:
    if hello.reference is not None:
      raise BadInput("--composer files plays recordings as they are, and takes no timbre. Leave out --ref-audio.")

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    if request.source is not None:
      log.warning("--composer files cannot go on from --src-audio, and starts with a track of its own.")
    kept = [] if request.prefix is None else [(int(high) << 16 | int(low), int(frame)) for high, low, frame in request.prefix]
    progress("loading")
    self._scan(SETTLE_S)
    playlist = self._playlist(request.state, request.prompt.caption)
    following = self._following(kept[-1] if kept else None, playlist, request.seed, progress)
    rows = [*kept, *itertools.islice(following, request.kept_frames - len(kept))]

    progress("composing")
    start, stop = request.span(self.geometry)
    state = np.array([(*divmod(key, 1 << 16), frame) for key, frame in rows], np.float32)  # A float32 holds 24 bits.
    return state[start:], self._render(rows)[start * FRAME_SAMPLES : stop * FRAME_SAMPLES]

  def provenance(self) -> dict[str, str]:
    return {"backend": "files", "tracks": str(len(self._paths))}

  def _scan(self, settle_s: float) -> None:
    """Take in the files that are new, and forget those that are gone."""
    paths, written_s = {}, {}
    for path in _audio_files(self._folder):
      key = zlib.crc32(bytes(path.relative_to(self._folder)))
      with contextlib.suppress(FileNotFoundError):
        written_s[key] = path.stat().st_mtime
        if key in self._paths or abs(time.time() - written_s[key]) >= settle_s:
          paths[key] = path
    self._paths = paths
    self._written_s |= written_s  # A track that is deleted as it plays stays in the cache, to fade out.

  def _playlist(self, state: str | None, caption: str) -> list[int]:
    """The tracks in the state's subfolder, or else in the one that the caption names first, or else all."""
    subfolders = {
      key: _plain(path.relative_to(self._folder).parts[0]) for key, path in self._paths.items() if path.parent != self._folder
    }
    words, names = WORD.findall(caption)[:MAX_CAPTION_WORDS], set(subfolders.values()) - {""}
    phrases = (" ".join(words[start : start + count]) for start in range(len(words)) for count in range(MAX_NAME_WORDS, 0, -1))
    named = next((name for name in map(_plain, itertools.chain([state or ""], phrases)) if name in names), None)
    return [key for key in self._paths if named is None or subfolders.get(key) == named]

  def _following(self, last: TrackFrame | None, playlist: list[int], seed: int, progress: Progress) -> Iterator[TrackFrame]:
    """The rest of the track that is playing, and then the playlist, round and round."""
    turn, after = (playlist.index(last[0]), last[1]) if last and last[0] in playlist else (seed, -1)
    unplayable = 0
    while unplayable < len(playlist):
      progress("loading")
      key = playlist[turn % len(playlist)]
      track = self._track(key)
      unplayable = 0 if track else unplayable + 1
      if track:
        yield from ((key, int(frame)) for frame in track.frames[track.frames > after])
      turn, after = turn + 1, -1
    raise BadInput(f"None of these tracks in {self._folder} can be played. Add a whole WAV, FLAC, MP3, M4A or Ogg file.")

  def _render(self, rows: list[TrackFrame]) -> Floats:
    """Each unbroken stretch fades in, and sounds on under the next as it fades out. So no sample depends on a later row."""
    fade_in = np.sin(np.linspace(0, np.pi / 2, CROSSFADE_FRAMES * FRAME_SAMPLES, dtype=np.float32))[:, None]
    out = np.zeros(((len(rows) + CROSSFADE_FRAMES) * FRAME_SAMPLES, CHANNELS), np.float32)
    row = 0
    for (key, offset), stretch in itertools.groupby((key, frame - row) for row, (key, frame) in enumerate(rows)):
      frames = len(list(stretch))
      if track := self._track(key):
        pcm = track.pcm(row + offset, frames + CROSSFADE_FRAMES)
        tail = pcm[frames * FRAME_SAMPLES :]
        tail *= fade_in[::-1][: len(tail)]
        if row:
          pcm[: len(fade_in)] *= fade_in[: len(pcm)]
        out[row * FRAME_SAMPLES :][: len(pcm)] += pcm
      row += frames
    return out

  def _track(self, key: int) -> LibraryTrack | None:
    return self._read_cached(key, self._written_s.get(key))

  def _read(self, key: int, written_s: float | None) -> LibraryTrack | None:
    """`written_s` tells the cache of a file that has been replaced."""
    try:
      return LibraryTrack(self._paths[key]) if key in self._paths else None
    except BadInput as error:
      log.warning("Skipping a track. %s", error)
      return None


def _plain(name: str) -> str:
  """A name without its case, spaces and punctuation. macOS stores accents apart from their letters."""
  return normalize_name("".join(WORD.findall(unicodedata.normalize("NFC", name))))


def _audio_files(folder: Path) -> list[Path]:
  shown = (path for path in folder.rglob("*") if not any(part.startswith(".") for part in path.relative_to(folder).parts))
  return sorted(
    (path for path in shown if path.suffix.lower() in INPUT_SUFFIXES and path.is_file()),
    key=lambda path: (str(path).casefold(), path),
  )


def fetch(spec: BackendSpec) -> None:
  """Refuse a folder in which no file can be played."""
  spec.require_no_adapter()
  folder = Path(spec.choice.model).expanduser()
  if not os.path.isdir(folder):  # noqa: PTH112 (pathlib raises for an overlong name)
    raise BadInput(f"--composer files plays a folder of your music, and {folder} is not one. Name it with --model FOLDER.")
  cause = f"It has no file that ends in {', '.join(INPUT_SUFFIXES)}. Name another folder."
  for path in _audio_files(folder):
    try:
      next(read_blocks(path, max_s=MAX_TRACK_S))
      return
    except BadInput as error:
      cause = str(error)
  raise BadInput(f"{folder} holds no music to play. {cause}")


def load(spec: BackendSpec) -> FilesBackend:
  return FilesBackend(Path(spec.choice.model).expanduser())
