"""Turns a prompt into the text that Stable Audio 3 reads, and that into T5Gemma's token ids."""

import logging

import tokenizers

from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt

log = logging.getLogger(__name__)

KEPT_END_TOKENS = 48  # of a caption that is cut: room for a role, the tempo and the key


def prompt_text(prompt: Prompt) -> str:
  """The model has no input but its text for a tempo or a key, and none at all for lyrics."""
  hints = [hint for hint in (prompt.bpm and f"{prompt.bpm} BPM", prompt.keyscale) if hint]
  return ", ".join([prompt.caption.rstrip(" ,."), *hints]) if hints else prompt.caption


class GemmaTokenizer:
  """The checkpoint's own `tokenizer.json`. It warns once of each text that it cuts."""

  def __init__(self, checkpoint: StableAudioCheckpoint):
    path = checkpoint.text.folder / "tokenizer.json"
    try:
      self._bpe = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except Exception as error:  # The library raises nothing narrower.
      raise BadInput(f"Cannot read {path}: {error}. Copy or download it again.") from error
    if self._bpe.get_vocab_size() > checkpoint.text_config.vocab_size:
      raise BadInput(f"{path} has more tokens than the text encoder beside it. Take both from the same checkpoint.")
    self._bpe.no_padding()
    self._bpe.no_truncation()
    self._limit = checkpoint.config.prompt_tokens
    self._last_cut: list[int] = []

  def encode(self, text: str) -> list[int]:
    """The official model cuts a long text from its end, and so loses the tempo. Here it loses what comes before that."""
    ids: list[int] = self._bpe.encode(text).ids
    if len(ids) <= self._limit:
      return ids
    start = ids[: self._limit - KEPT_END_TOKENS]
    if start != self._last_cut:
      self._last_cut = start
      log.warning("The caption is too long for the prompt's %d tokens, so %d are left out.", self._limit, len(ids) - self._limit)
    return start + ids[-KEPT_END_TOKENS:]
