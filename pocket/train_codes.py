"""The audio tokenizer and detokenizer learn to keep a song's chords and its place in the phrase, which is what a cover needs."""

from typing import Any

import numpy as np
import torch
from diffusers.pipelines.ace_step.modeling_ace_step import AceStepAudioTokenDetokenizer, AceStepAudioTokenizer

from pocket import configs
from pocket.controls import BPM_RANGE
from pocket.examples import PHRASE_BEATS, draw_arrangement
from pocket.music import Song, render, sketch
from pocket.optimizer import fit

STEPS, RATE = 800, 3e-3
EXCERPTS, EXCERPT_FRAMES = 24, 20


def train(rng: np.random.Generator, steps: int = STEPS) -> Any:
  tokenizer, detokenizer = (kind.from_config(configs.DIT) for kind in (AceStepAudioTokenizer, AceStepAudioTokenDetokenizer))
  network = torch.nn.ModuleDict({"tokenizer": tokenizer, "detokenizer": detokenizer})
  half_step = 1 / (torch.tensor(configs.DIT["fsq_input_levels"]) - 1)

  def excerpt() -> tuple[Any, Any]:
    beats_F = rng.uniform(0, PHRASE_BEATS) + np.arange(EXCERPT_FRAMES) * rng.uniform(*BPM_RANGE) / 1500
    song, arrangement = Song(rng, 2), draw_arrangement(rng)
    latents_FC = 2 ** rng.uniform(-1, 1) * render(song, beats_F, lambda _: arrangement)
    return latents_FC + rng.normal(0, 0.1, latents_FC.shape), sketch(song, beats_F, arrangement.key)

  def loss_at(_: int) -> Any:
    latents, wanted = torch.tensor(np.array([excerpt() for _ in range(EXCERPTS)]), dtype=torch.float32).unbind(1)
    groups = tokenizer.audio_acoustic_proj(latents).unflatten(1, (-1, configs.DIT["pool_window_size"]))
    z = tokenizer.quantizer.project_in(tokenizer.attention_pooler(groups))
    bounded = ((1 + half_step) * (z / (1 + half_step)).tanh()).clamp(-1, 1)
    noisy = bounded + half_step * (2 * torch.rand_like(z) - 1)  # Noise as large as the rounding stands in for it.
    return (detokenizer(tokenizer.quantizer.project_out(noisy)) - wanted).square().mean()

  fit("audio tokenizer", network, loss_at, steps, RATE)
  return network
