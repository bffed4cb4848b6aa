"""A back end whose every beat is known, and ways to fill a bank from it."""

import functools
import zlib

import msgspec
import numpy as np

from ace_tiny.prompt import Prompt
from composer.backends.base import GEOMETRY, Backend, prepare_backend
from composer.bank.growth import BankGrower, bank_targets
from composer.bank.store import Bank
from composer.music.score import MusicTarget, Score
from composer.protocol.worker import Hello, Section, Timing
from tests.band import play

RATE, FRAME = 48_000, 1920
CALM = MusicTarget(Prompt("calm", bpm=103), "verse", "calm")
WILD = MusicTarget(Prompt("wild", bpm=137), "chorus", "wild")
SONG_S = 62


def score_of(*states):
  return Score(states[0], states={state.state: (state, None) for state in states})


@functools.cache
def song(bpm):
  """The sound, and the times of its beats. A soft chord is held throughout, so that a cut anywhere would click."""
  pcm, beats_s = play("rock", bpm, SONG_S, first_s=0.0)
  held = sum(0.02 * np.sin(2 * np.pi * hz / RATE * np.arange(len(pcm))) for hz in (130.81, 196.0, 329.63))
  return pcm + held.astype(np.float32)[:, None], beats_s


class BandBackend(Backend):
  """Plays on through one song for each tempo. A row holds its frame's place in the song, the tempo, and a mark of the caption."""

  geometry = msgspec.structs.replace(GEOMETRY, state_width=3)

  def compose(self, request, progress):
    bpm = request.prompt.bpm or 103
    kept = np.zeros((0, 3), np.float32) if request.prefix is None else request.prefix
    first = kept[-1, 0] + 1 if len(kept) and kept[-1, 1] == bpm else 0
    places = (first + np.arange(request.kept_frames - len(kept))) % (SONG_S * 25)
    new = np.stack(
      [places, np.full_like(places, bpm), np.full_like(places, zlib.crc32(request.prompt.caption.encode()) % 999)], 1
    )
    state = np.concatenate([kept, new.astype(np.float32)])
    start, stop = request.span(self.geometry)
    return state[start:], sound_of(state[start:stop])

  def provenance(self):
    return {"backend": "band"}


def sound_of(rows):
  return np.concatenate([song(int(bpm))[0][int(place) * FRAME :][:FRAME] for place, bpm, _ in rows])


def fetch(spec):
  return "band"


def load(spec):
  return BandBackend()


def grow(bank, seconds):
  """Fill a bank, and return the requests that it took."""
  backend, requests = BandBackend(), []
  grower = BankGrower(bank, prepare_backend(backend, Hello(prompt=CALM.prompt), None), seed=1)
  while target := grower.neediest(bank_targets(bank.score), seconds):
    requests.append(request := grower.request(target, len(requests) + 1).request)
    state, pcm = backend.compose(request, None)
    if not grower.on_section(Section(serial=request.serial, state=state, pcm=pcm, timing=Timing(0.0))):
      break
  return requests


def open_bank(*states, **options):
  return Bank(score_of(*states or (CALM, WILD)), "band", **options)
