"""Tokenizes captions and lyrics with Qwen's BPE, and shortens them to the official limits."""

import logging
import re
from collections.abc import Sequence

from msgspec.structs import replace

from ace_tiny.checkpoint.tensors import TensorFiles
from ace_tiny.checkpoint.vocabulary import END_OF_TEXT
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt, Task

log = logging.getLogger(__name__)

CAPTION_TOKENS = 256
LYRIC_TOKENS = 2048
QUOTED = 30  # characters
LAST_WORD, FIRST_WORD = re.compile(r"\s\S{0,20}\Z"), re.compile(r"\A\S{0,20}\s")  # A cut may have split these.


class Tokenizer:
  """Turns prompts into the text encoder's token ids, and warns once of each one that it cuts."""

  def __init__(self, text_encoder: TensorFiles):
    vocabulary = text_encoder.store.vocabulary()
    self._bpe = vocabulary.bpe(text_encoder.store.path)
    self._end = vocabulary.added[END_OF_TEXT]
    self._bpe.add_special_tokens(list(vocabulary.added))
    self.warned: dict[str, str] = {}  # How the last caption and lyrics that were cut begin. `play` asks for each many times.

  def encode(self, text: str, limit: int | None = None) -> list[int]:
    """The ids of `text` and an end token, cut to `limit` but keeping that token."""
    return [*self._bpe.encode(text).ids[: limit and limit - 1], self._end]

  def decode(self, ids: Sequence[int]) -> str:
    return str(self._bpe.decode(list(ids), skip_special_tokens=False))

  def caption_ids(self, prompt: Prompt, task: Task, duration_s: float) -> list[int]:
    return self.encode(self.fitted(prompt, task, duration_s).caption_text(task, duration_s))

  def fitted(self, prompt: Prompt, task: Task, duration_s: float, track: str = "") -> Prompt:
    """The prompt, with its caption shortened if the whole would pass CAPTION_TOKENS.

    The official model cuts a long prompt from its end, and so loses the tempo and the key. Here the caption is cut.
    It loses its middle, since a section's role or a trigger word may stand at its end.
    """

    def spare_tokens(caption: str) -> int:
      return CAPTION_TOKENS - len(self.encode(replace(prompt, caption=caption).caption_text(task, duration_s, track)))

    caption = prompt.caption
    if spare_tokens(caption) >= 0:
      return prompt

    offsets = self._bpe.encode(caption).offsets
    for kept in range(min(spare_tokens("."), len(offsets)) // 2, 0, -1):
      head = LAST_WORD.sub("", caption[: offsets[kept - 1][1]]).rstrip(" ,.")
      tail = FIRST_WORD.sub("", caption[offsets[-kept][0] :])
      shorter = f"{head}, {tail}"
      if spare_tokens(shorter) >= 0:
        cut = f"The words between {head[-QUOTED:]!r} and {tail[:QUOTED]!r} are left out"
        self._warn("caption", caption, f"The caption is too long for the prompt's {CAPTION_TOKENS} tokens. {cut}.")
        return replace(prompt, caption=shorter)
    raise BadInput(f"The tracks and the hints leave no room for a caption in {CAPTION_TOKENS} tokens. Shorten them.")

  def lyric_ids(self, prompt: Prompt) -> list[int]:
    text = prompt.lyric_text()
    encoding = self._bpe.encode(text)
    if len(encoding) > LYRIC_TOKENS:  # At just that many, only a second end token is lost.
      last = text[: encoding.offsets[LYRIC_TOKENS - 2][1]][-QUOTED:]
      self._warn(
        "lyrics", prompt.lyrics, f"The lyrics are too long for their {LYRIC_TOKENS:,} tokens, and are cut after {last!r}."
      )
    return self.encode(text, LYRIC_TOKENS)

  def lyric_span(self, prompt: Prompt, ids: list[int]) -> slice:
    """Where the lyrics themselves lie in the prompt's `lyric_ids`: after the header, and before the first end token."""
    header = self.encode(replace(prompt, lyrics="").lyric_text())
    return slice(header.index(self._end), ids.index(self._end))

  def _warn(self, field: str, text: str, message: str) -> None:
    if self.warned.get(field) != text[:QUOTED]:
      self.warned[field] = text[:QUOTED]
      log.warning("%s", message)
