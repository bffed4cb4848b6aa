"""A tokenizer and a small Qwen3 that learn to write a prompt's controls into its last rows, and to leave the others blank."""

from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import models, pre_tokenizers, processors, trainers

from ace_tiny.checkpoint.locate import POCKET_FOLDER
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS
from ace_tiny.checkpoint.vocabulary import END_OF_TEXT, Vocabulary
from pocket import captions, configs
from pocket.controls import WIDTH
from pocket.optimizer import fit

STEPS, RATE, BATCH = 4000, 4e-3, 32
CONTROL_ROWS = 5  # the tokens after the duration, which have seen the whole prompt
LONG_EVERY, LONG_WORDS = 40, 110  # Now and then the captions are so long that some are cut.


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


def train(rng: np.random.Generator, tokenizer: tokenizers.Tokenizer, steps: int = STEPS) -> Any:
  """The encoder as `qwen`, and the DiT's `text_projector`."""
  config = transformers.Qwen3Config(**configs.TEXT | {"vocab_size": tokenizer.get_vocab_size(), "initializer_range": 0.08})
  network = torch.nn.ModuleDict(
    {"qwen": transformers.Qwen3Model(config), "text_projector": torch.nn.Linear(configs.TEXT_WIDTH, WIDTH, bias=False)}
  )
  torch.nn.init.zeros_(network.text_projector.weight)

  def loss_at(step: int) -> Any:
    long = step % LONG_EVERY == LONG_EVERY - 1
    batch = [captions.draw(rng, LONG_WORDS if long else (2, 5, 12)[step % 3]) for _ in range(BATCH // 2 if long else BATCH)]
    prompts = [tokenizer.encode(text).ids for text, _ in batch]
    ids = torch.zeros(len(batch), min(CAPTION_TOKENS, max(map(len, prompts))), dtype=torch.long)
    wanted, weights = torch.zeros(*ids.shape, WIDTH), torch.zeros(ids.shape)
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

  fit("text encoder", network, loss_at, steps, RATE)
  return network
