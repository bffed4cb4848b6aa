"""The planner's tokenizer, and its prompts in the chat templates that it was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from ace_tiny.checkpoint import vocabulary
from ace_tiny.checkpoint.checkpoint import NetworkWeights
from ace_tiny.checkpoint.config import TextConfig
from ace_tiny.errors import BadInput
from ace_tiny.prompt import INSTRUCTIONS, INSTRUMENTAL
from ace_tiny.request import CODEBOOK_SIZE, Request

SPECIAL_TOKENS = vocabulary.TURN_START, vocabulary.TURN_END, vocabulary.THINK, vocabulary.THINK_END, vocabulary.FIRST_CODE

GENERATE = INSTRUCTIONS["cover"]
INSPIRE = "Expand the user's input into a more detailed and specific musical description:"
FORMAT = "Format the user's input into a more detailed and specific musical description:"
UNDERSTAND = "Understand the given musical conditions and describe the audio semantics accordingly:"
NO_INPUT = "NO USER INPUT"


class PlannerTokenizer:
  """Encodes and decodes text, and knows the layout of the vocabulary: text, then a few special tokens, then the audio codes."""

  def __init__(self, weights: NetworkWeights[TextConfig]):
    known = weights.store.vocabulary()
    path = weights.store.path
    size = weights.config.vocab_size
    if missing := [token for token in SPECIAL_TOKENS if known.added.get(token, size) >= size]:
      raise BadInput(f"{path} is no planner: it has no token {missing[0]}. Use one of the acestep-5Hz-lm models.")
    self._bpe = known.bpe(path)
    self.turn_start, self.turn_end, self.think, self.think_end, first_code = (known.added[token] for token in SPECIAL_TOKENS)
    self.text = range(len(known.tokens))
    self.prose = range(self.turn_end + 1)  # the rows of the head that writing needs
    self.codes = range(first_code, min(size, first_code + CODEBOOK_SIZE))  # The published models have more, which mean nothing.

  def encode(self, text: str) -> list[int]:
    """Encodes it as plain text, even where it spells a special token or a code."""
    return list(self._bpe.encode(text).ids)

  def decode(self, ids: Sequence[int]) -> str:
    return str(self._bpe.decode(list(ids)))


def is_instrumental(request: Request) -> bool:
  return request.lyrics.strip().lower() == INSTRUMENTAL.lower()


def known_fields(request: Request) -> dict[str, int | str]:
  """The fields of the reasoning block that the request gives, as the block spells them."""
  fields = {
    "bpm": request.bpm,
    "caption": request.caption,
    "duration": str(int(request.duration)) if request.duration else "",
    "keyscale": request.keyscale,
    "language": request.vocal_language,
    "timesignature": request.timesignature.removesuffix("/4"),
  }
  texts = {name: str(value) for name, value in fields.items() if value}
  return {name: int(text) if text.isdecimal() and len(text) < 9 else text for name, text in texts.items()}


@dataclass(frozen=True)
class ChatTemplates:
  """Builds the token ids of the prompt for each of the planner's tasks. Guidance leads away from the `_null` prompts."""

  tokens: PlannerTokenizer

  def generate(self, request: Request) -> list[int]:
    return self._chat(GENERATE, f"{_song(request.caption, request.lyrics)}\n")

  def generate_null(self, request: Request) -> list[int]:
    negative = _negative(request)
    return self._chat(GENERATE, f"{_song(negative, request.lyrics)}\n" if negative else f"# Lyric\n{request.lyrics}\n")

  def inspire(self, request: Request) -> list[int]:
    return self._chat(INSPIRE, f"{request.caption}\n\ninstrumental: {str(is_instrumental(request)).lower()}")

  def format(self, request: Request) -> list[int]:
    return self._chat(FORMAT, _song(request.caption, request.lyrics))

  def understand(self, codes: Sequence[int]) -> list[int]:
    known = self.tokens.codes  # Only the miniature lacks some, and to it one means as little as another.
    return self._chat(UNDERSTAND, "", [known[code % len(known)] for code in codes])

  def codes(self, request: Request) -> list[int]:
    block = yaml.dump(known_fields(request), allow_unicode=True, sort_keys=True).strip()
    return self.generate(request) + self._reasoning(block)

  def codes_null(self, request: Request) -> list[int]:
    return self._chat(GENERATE, _negative(request) or NO_INPUT) + self._reasoning("")

  def _chat(self, instruction: str, user: str, codes: Sequence[int] = ()) -> list[int]:
    """A system turn and a user turn. The assistant's turn is left open."""
    tokens = self.tokens
    turns = tokens.encode(f"system\n# Instruction\n{instruction}\n\n"), [*tokens.encode(f"user\n{user}"), *codes]
    ids = [token for turn in turns for token in (tokens.turn_start, *turn, tokens.turn_end, *tokens.encode("\n"))]
    return [*ids, tokens.turn_start, *tokens.encode("assistant\n")]

  def _reasoning(self, block: str) -> list[int]:
    return [self.tokens.think, *self.tokens.encode(f"\n{block}\n"), self.tokens.think_end, *self.tokens.encode("\n\n")]


def _song(caption: str, lyrics: str) -> str:
  return f"# Caption\n{caption}\n\n# Lyric\n{lyrics}"


def _negative(request: Request) -> str:
  return "" if request.lm_negative_prompt.strip() in ("", NO_INPUT) else request.lm_negative_prompt
