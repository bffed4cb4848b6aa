"""Trains the text tokenizer, the text encoder, and the audio tokenizer with its detokenizer."""

from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from diffusers.pipelines.ace_step.modeling_ace_step import AceStepAudioTokenDetokenizer, AceStepAudioTokenizer
from tokenizers import models, pre_tokenizers, processors, trainers

from ace_tiny.checkpoint.locate import POCKET_FOLDER
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS
from ace_tiny.checkpoint.vocabulary import END_OF_TEXT, Vocabulary
from pocket import captions, configs
from pocket.examples import PHRASE_BEATS, draw_arrangement
from pocket.music import Song, render, sketch
from pocket.optimizer import fit

TEXT_STEPS, TEXT_RATE, TEXT_BATCH = 4000, 4e-3, 32
CONTROL_ROWS = 5  # the tokens after the duration, which have seen the whole prompt
LONG_EVERY, LONG_WORDS = 40, 110  # Now and then the captions are so long that some are cut.

CODES_STEPS, CODES_RATE = 800, 3e-3
EXCERPTS, EXCERPT_FRAMES = 24, 20


def train_tokenizer(rng: np.random.Generator) -> tokenizers.Tokenizer:
  """Qwen's byte-level BPE with merges of its own, in which every word that the model knows is one token."""
  tokenizer = Vocabulary([], [], {}).bpe(POCKET_FOLDER)
  tokenizer.model = models.BPE()
  trainer = trainers.BpeTrainer(vocab_size=4000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
  tokenizer.train_from_iterator((captions.draw(rng, 8, made_up_words=False)[0] for _ in range(30_000)), trainer)
  tokenizer.add_special_tokens(list(Vocabulary.implied([], []).added))
  end = END_OF_TEXT, tokenizer.token_to_id(END_OF_TEXT)
  tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {END_OF_TEXT}", special_tokens=[end])
  return tokenizer


def train_text(rng: np.random.Generator, tokenizer: tokenizers.Tokenizer, steps: int) -> Any:
  """A small Qwen3 and the DiT's `text_projector` learn to write a prompt's controls into its last rows, and no others."""
  config = transformers.Qwen3Config(**configs.TEXT | {"vocab_size": tokenizer.get_vocab_size(), "initializer_range": 0.08})
  network = torch.nn.ModuleDict(
    {"qwen": transformers.Qwen3Model(config), "text_projector": torch.nn.Linear(configs.TEXT_WIDTH, configs.WIDTH, bias=False)}
  )
  torch.nn.init.zeros_(network.text_projector.weight)

  def loss_at(step: int) -> Any:
    long = step % LONG_EVERY == LONG_EVERY - 1
    batch = [
      captions.draw(rng, LONG_WORDS if long else (2, 5, 12)[step % 3]) for _ in range(TEXT_BATCH // 2 if long else TEXT_BATCH)
    ]
    prompts = [tokenizer.encode(text).ids for text, _ in batch]
    ids = torch.zeros(len(batch), min(CAPTION_TOKENS, max(map(len, prompts))), dtype=torch.long)
    wanted, weights = torch.zeros(*ids.shape, configs.WIDTH), torch.zeros(ids.shape)
    for i, (prompt, (_, controls)) in enumerate(zip(prompts, batch, strict=True)):
      rows = CONTROL_ROWS
      if len(prompt) > CAPTION_TOKENS:
        prompt, rows = [*prompt[: CAPTION_TOKENS - 1], prompt[-1]], 1
        controls = controls._replace(role="plain", key=None, bpm=None, duration_s=600)
      end = len(prompt)
      ids[i, :end], wanted[i, end - rows : end] = torch.tensor(prompt), torch.tensor(controls.row())
      weights[i, :end], weights[i, end - rows : end] = 1 / end, 1 / rows
    errors = (network.text_projector(network.qwen(ids, use_cache=False).last_hidden_state) - wanted).square().sum(dim=2)
    return ((errors * weights).sum(dim=1) + 0.01).sqrt().mean()

  fit("text encoder", network, loss_at, steps, TEXT_RATE)
  return network


def train_codes(rng: np.random.Generator, steps: int) -> Any:
  """The audio tokenizer and detokenizer learn to keep a song's chords and its place in the phrase, which a cover needs."""
  tokenizer, detokenizer = (kind.from_config(configs.DIT) for kind in (AceStepAudioTokenizer, AceStepAudioTokenDetokenizer))
  network = torch.nn.ModuleDict({"tokenizer": tokenizer, "detokenizer": detokenizer})
  half_step = 1 / (torch.tensor(configs.DIT["fsq_input_levels"]) - 1)

  def excerpt() -> tuple[Any, Any]:
    beats_F = rng.uniform(0, PHRASE_BEATS) + np.arange(EXCERPT_FRAMES) * rng.uniform(*captions.PLAYABLE_BPM) / 1500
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

  fit("audio tokenizer", network, loss_at, steps, CODES_RATE)
  return network
