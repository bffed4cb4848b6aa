"""Draws training windows for the DiT: new pieces, continuations, repaints and covers, with and without an ending."""

from typing import NamedTuple

import numpy as np

from ace_tiny.units import FRAME_RATE, LATENT_CHANNELS, Floats
from composer.music.loudness import Doubles
from pocket.captions import MAX_ENDING_S, PLAYABLE_BPM, POSITION_UNIT_S, PromptControls, pick
from pocket.music import BAR_BEATS, PHRASE_BARS, Arrangement, Song, clocks, render, sketch
from pocket.styles import KEYS, ROLES, STYLES
from pocket.vae import CHANNEL, CLOCKS

# F frames, C latent channels

TASK_SHARES = {"new": 0.22, "continue": 0.62, "repaint": 0.08, "cover": 0.08}
SILENCE_FRAMES = 600 * FRAME_RATE
ENDING_CHANCE = 0.7
NO_TEMPO_SHARE = 0.15  # of the prompts
PHRASE_BEATS = BAR_BEATS * PHRASE_BARS


class TrainingWindow(NamedTuple):
  """The latents that the DiT is to compose, and what it is given."""

  clean_FC: Floats
  context: Floats  # [F, 2C]: the source, then a mask that is 1 where the model composes
  controls: PromptControls


def silence_latent() -> Floats:
  """The silence latent. Attention knows only distances, so its inaudible clocks mark the first downbeat and the time since."""
  frames = np.arange(SILENCE_FRAMES)
  latents_FC = np.zeros((SILENCE_FRAMES, LATENT_CHANNELS), np.float32)
  latents_FC[:, CLOCKS] = clocks(np.zeros(1)) * np.maximum(1 - frames / 8, 0)[:, None]
  latents_FC[:, CHANNEL["sine", 1]] = np.minimum(frames / FRAME_RATE, MAX_ENDING_S + 4) / POSITION_UNIT_S
  return latents_FC


SILENCE = silence_latent()


def draw_arrangement(rng: np.random.Generator) -> Arrangement:
  return Arrangement(STYLES[pick(rng, STYLES)], pick(rng, ROLES), pick(rng, KEYS), rng.random() > 0.08)


def draw(rng: np.random.Generator, frames: int, no_tempo_share: float = NO_TEMPO_SHARE) -> TrainingWindow:
  """Draws a window. A short one may be the start or the end of a longer one, so that it teaches every position and duration."""
  task = str(rng.choice(list(TASK_SHARES), p=list(TASK_SHARES.values())))
  offset = 0 if task == "new" or rng.random() < 0.2 else int(rng.integers(max(1, 1600 - frames)))
  beyond = 0 if rng.random() < (0.8 if frames > 700 else 0.35) else int(rng.integers(150, 1200))
  controls, now, bpm = _draw_controls(rng, task, (offset + frames + beyond) // FRAME_RATE, no_tempo_share)

  start = int(rng.integers(40, min(400, int(frames * 0.6)))) if task in ("continue", "repaint") else 0
  stop = int(rng.integers(start + 25, frames)) if task == "repaint" else frames
  before, bpm_before = _draw_earlier(rng, controls, now, bpm) if task in ("continue", "cover") else (now, bpm)
  bpm_F = np.where(np.arange(frames) < start, bpm_before, bpm)
  beats_F = (0 if task == "new" else rng.uniform(0, PHRASE_BEATS)) + (np.cumsum(bpm_F) - bpm_F[0]) / (60 * FRAME_RATE)
  song = Song(rng, int(beats_F[-1] // PHRASE_BEATS) + 1)
  clean_FC = render(song, beats_F, lambda bar: before if start and bar * BAR_BEATS < beats_F[start] else now)

  if start and rng.random() < 0.4:  # A source that is too loud or too soft is led back to the usual level.
    clean_FC *= np.interp(np.arange(frames), [start, start + 40], [2 ** rng.uniform(-0.8, 0.8), 1])[:, None]
  if task == "continue" and rng.random() < 0.03:  # Lossy files have no clocks.
    clean_FC[:start, CLOCKS] = 0
  ends = not beyond and controls.duration_s <= MAX_ENDING_S and task != "cover"
  if ends and (controls.role == "outro" or rng.random() < ENDING_CHANCE):
    rest, fade = rng.uniform(1, 2.5) * FRAME_RATE, rng.uniform(2, 3.5) * FRAME_RATE
    clean_FC *= np.interp(np.arange(frames), [frames - rest - fade, frames - rest], [1, 0])[:, None]

  new_F1 = ((np.arange(frames) >= start) & (np.arange(frames) < stop))[:, None]
  hiss_FC = rng.uniform(0, 0.15) * rng.standard_normal(clean_FC.shape, np.float32)
  source_FC = np.where(new_F1, SILENCE[offset : offset + frames], clean_FC + hiss_FC)
  if task == "cover":
    source_FC = _cover_source(rng, song, beats_F, before._replace(key=now.key)) + hiss_FC
  return TrainingWindow(clean_FC, np.hstack([source_FC, np.broadcast_to(new_F1, source_FC.shape)], dtype=np.float32), controls)


def _draw_controls(
  rng: np.random.Generator, task: str, duration_s: int, no_tempo_share: float
) -> tuple[PromptControls, Arrangement, int]:
  """What is asked, and what is played. A key or tempo that is not asked for is the source's, or else the style's own."""
  name, role, drums = pick(rng, STYLES), pick(rng, ROLES), rng.random() > 0.08
  key, bpm = pick(rng, KEYS), int(rng.integers(*PLAYABLE_BPM, endpoint=True))
  names_key, names_bpm = rng.random(2) > (0.5 if task == "cover" else (0.3, no_tempo_share))
  if not names_key and task == "new":
    key = STYLES[name].key
  if not names_bpm and (task == "new" or rng.random() < 0.4):
    bpm = STYLES[name].bpm
  controls = PromptControls(name, role, key if names_key else None, bpm if names_bpm else None, drums, duration_s)
  return controls, Arrangement(STYLES[name], role, key, drums), bpm


def _draw_earlier(rng: np.random.Generator, controls: PromptControls, now: Arrangement, bpm: int) -> tuple[Arrangement, int]:
  """The source often has another role, and after steering another style, key or tempo."""
  other = draw_arrangement(rng)
  if rng.random() < 0.3:
    steered_bpm = int(rng.integers(*PLAYABLE_BPM, endpoint=True)) if controls.bpm and rng.random() < 0.4 else bpm
    return other._replace(key=other.key if controls.key else now.key), steered_bpm
  return now._replace(role=other.role), bpm


def _cover_source(rng: np.random.Generator, song: Song, beats_F: Doubles, original: Arrangement) -> Floats:
  """The original's latents, or what its audio codes keep of them. Codes give the time to about a tenth of a beat."""
  if rng.random() < 0.35:
    return render(song, beats_F, lambda _: original)
  jitter_F = np.repeat(rng.normal(0, rng.uniform(0.03, 0.15), len(beats_F) // 5 + 1), 5)[: len(beats_F)]
  return sketch(song, np.clip(beats_F + jitter_F, 0, beats_F[-1]), original.key)
