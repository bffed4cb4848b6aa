"""Generates the planner's tokens: guidance, sampling, the loop that decodes a batch, and constrained decoding.

Sampling happens on the host, so a seed draws the same numbers on every device. A constrained reply can only be valid metadata,
a caption, lyrics or audio codes. Tokens that are forced need no logits, so they are sent to the model together.
"""

import contextlib
import logging
import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

import numpy as np
import yaml

from ace_tiny.errors import Failure, Setting
from ace_tiny.planner.prompts import PlannerTokenizer
from ace_tiny.prompt import BPM_RANGE, LANGUAGES
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.planner.qwen3 import PlannerNetwork


Result = TypeVar("Result")
# A reply in progress. It yields the tokens to append, is sent the logits that follow them, and returns its result.
Reply: TypeAlias = Generator[list[int], Floats, Result]

# In the order of the reasoning block. The caption is free text.
FIELD_VALUES: dict[str, Iterable[object]] = {
  "bpm": range(BPM_RANGE[0], BPM_RANGE[1] + 1),
  "caption": (),
  "duration": range(10, 601),
  "keyscale": [f"{note}{sign} {mode}" for note in "ABCDEFG" for sign in ("", "#", "b", "♯", "♭") for mode in ("major", "minor")],
  "language": LANGUAGES.split(),
  "timesignature": (2, 3, 4, 6),
}
CAPTION_TOKENS = 512
FIELD_TOKENS = 128  # The names, marks and drawn values of a block take fewer, even at one token a byte.
LYRIC_HEADER = re.compile(r"\A\s*(#\s*languages?\s*\n[^\n]*\n\s*)?#\s*lyrics?\s*(\n|\Z)", re.IGNORECASE)
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffd]")  # The last is what a broken UTF-8 sequence decodes to.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenSampler:
  """Draws a token from logits."""

  temperature: float  # 0 takes the likeliest token
  top_k: int  # 0 is off
  top_p: float  # 0 and 1 are off
  rng: np.random.Generator

  def __call__(self, logits: Floats) -> int:
    """An index into `logits`. Those that are minus infinity are never drawn."""
    sums = np.cumsum(self._weights(logits), dtype=np.float64)
    return int(np.searchsorted(sums, self.rng.random() * sums[-1], side="right"))

  def _weights(self, logits: Floats) -> Floats:
    """In proportion to each token's probability. Top-p keeps the token that crosses it, and both cuts keep ties."""
    with np.errstate(over="ignore"):
      weights: Floats = np.exp((logits - logits.max()) / np.float32(max(self.temperature, 1e-30)))
    nucleus = 0 < self.top_p < 1
    if not (nucleus or self.top_k):
      return weights
    ranked = np.sort(weights)[::-1][: self.top_k or None]
    sums = np.cumsum(ranked, dtype=np.float64)
    cutoff = ranked[np.searchsorted(sums, self.top_p * sums[-1]) if nucleus else -1]
    return np.where(weights >= cutoff, weights, np.float32(0))


@dataclass(frozen=True)
class Completion(Generic[Result]):
  """A prompt, and the reply that is to be generated for it."""

  prompts: Sequence[list[int]]  # its own, and for guidance the null prompt
  reply: Reply[Result]
  max_tokens: int


def guided(logits: Sequence[Floats] | Floats, scale: float) -> Floats:
  """Classifier-free guidance of the first row away from the second, the null prompt's. A single row stays as it is."""
  conditional, null = logits[0], logits[-1]
  return null + np.float32(scale) * (conditional - null) if len(logits) > 1 else conditional


def complete(
  network: "PlannerNetwork", completions: Sequence[Completion[Result]], head: range, scale: float, on_pass: Callable[[int], None]
) -> list[Result]:
  """Generates all the replies at once, so that they share every pass over the weights.

  The replies are sent the logits of the tokens in `head`. `on_pass` is told how many tokens the longest has drawn.
  """
  sequences = [(i, prompt) for i, completion in enumerate(completions) for prompt in completion.prompts]
  network.start([len(prompt) + completions[i].max_tokens for i, prompt in sequences])
  pending: dict[int, list[int]] = {}  # what each unfinished reply appends next
  results: dict[int, Result] = {}

  def resume(i: int, logits: Floats | None) -> None:
    try:
      pending[i] = next(completions[i].reply) if logits is None else completions[i].reply.send(logits)
    except StopIteration as end:
      results[i] = end.value
      pending.pop(i, None)

  for i in range(len(completions)):
    resume(i, None)  # A reply whose every field is given ends here.

  drawn = 0
  while pending:
    appended = {s: ([] if drawn else prompt) + pending[i] for s, (i, prompt) in enumerate(sequences) if i in pending}
    rows = network.extend(appended, head, lambda done=drawn: on_pass(done))  # type: ignore[misc]
    for i in list(pending):
      logits = guided([row for s, row in rows.items() if sequences[s][0] == i], scale)
      if not np.isfinite(logits).all():
        raise Failure(
          "The planner gave non-finite logits. Try ", Setting("precision", "fp32"), ", or download its weights again."
        )
      resume(i, logits)
    drawn += 1
    on_pass(drawn)
  return [results[i] for i in range(len(completions))]


def audio_codes(tokens: PlannerTokenizer, sampler: TokenSampler, count: int) -> Reply[list[int]]:
  """A reply of exactly `count` codes. It is sent the logits of the codes alone, so it cannot end sooner or later."""
  codes: list[int] = []
  for _ in range(count):
    logits = yield [tokens.codes[code] for code in codes[-1:]]
    codes.append(sampler(logits))
  return codes


@dataclass
class DescriptionDecoder:
  """Decodes the reasoning block, and perhaps lyrics after it. Its reply is sent the logits of `tokens.prose`."""

  tokens: PlannerTokenizer
  sampler: TokenSampler
  given: Mapping[str, object]  # These fields are forced, so that the others can follow from them.
  with_caption: bool
  max_lyric_tokens: int  # 0 for no lyrics

  def __post_init__(self) -> None:
    self._forced = {name: self.tokens.encode(f" {value}\n") for name, value in self.given.items()}
    self._pending: list[int] = []

  @property
  def max_tokens(self) -> int:
    return FIELD_TOKENS + sum(map(len, self._forced.values())) + self.with_caption * CAPTION_TOKENS + self.max_lyric_tokens

  def reply(self) -> Reply[dict[str, str]]:
    """Its result is the fields that were not given."""
    fields = {}
    self._pending += [self.tokens.think, *self.tokens.encode("\n")]
    for name, values in FIELD_VALUES.items():
      if name == "caption" and not self.with_caption:
        continue
      self._pending += self.tokens.encode(f"{name}:")
      if name in self._forced:
        self._pending += self._forced[name]
      else:  # As in the official code, the language is never left to chance.
        fields[name] = yield from self._caption() if name == "caption" else self._one_of(values, greedy=name == "language")
    self._pending.append(self.tokens.think_end)
    if self.max_lyric_tokens:
      fields["lyrics"] = yield from self._lyrics()
    return fields

  def _logits(self) -> Reply[Floats]:
    """Hands over the pending tokens, and receives the logits that follow them."""
    appended, self._pending = self._pending, []
    return (yield appended)

  def _one_of(self, values: Iterable[object], greedy: bool) -> Reply[str]:
    """Walks down the trie of the values' tokens. Each ends its line, so none is the start of another."""
    candidates = {str(value): self.tokens.encode(f" {value}\n") for value in values}
    while len(candidates) > 1:
      branches = sorted({ids[0] for ids in candidates.values()})
      taken = 0
      if len(branches) > 1:
        logits = (yield from self._logits())[branches]
        taken = int(logits.argmax()) if greedy else self.sampler(logits)
      self._pending.append(branches[taken])
      candidates = {value: ids[1:] for value, ids in candidates.items() if ids[0] == branches[taken]}
    [(value, rest)] = candidates.items()
    self._pending += rest
    return value

  def _caption(self) -> Reply[str]:
    """It goes on past the end of a line while the likeliest next token is an indent."""
    ids: list[int] = []
    while len(ids) < CAPTION_TOKENS:
      logits = (yield from self._logits())[: len(self.tokens.text)]
      if self.tokens.decode(ids[-1:]).endswith("\n") and (caption := _unfolded(self.tokens.decode(ids))):
        token = int(logits.argmax())
        if not self.tokens.decode([token]).startswith((" ", "\t")):
          return caption
      else:
        logits[self.tokens.encode("`")] = -np.inf
        token = self.sampler(logits)
      ids.append(token)
      self._pending.append(token)
    log.warning("The planner's caption is cut at its limit of %d tokens.", CAPTION_TOKENS)
    self._pending += self.tokens.encode("\n")
    return _unfolded(self.tokens.decode(ids))

  def _lyrics(self) -> Reply[str]:
    ids: list[int] = []
    while len(ids) < self.max_lyric_tokens:
      logits = yield from self._logits()
      logits[len(self.tokens.text) : self.tokens.turn_end] = -np.inf
      token = self.sampler(logits)
      if token == self.tokens.turn_end:
        break
      ids.append(token)
      self._pending.append(token)
    else:
      log.warning("The planner's lyrics are cut at its limit of %d tokens. Check how they end.", self.max_lyric_tokens)
    return LYRIC_HEADER.sub("", UNPRINTABLE.sub("", self.tokens.decode(ids))).strip()


def _unfolded(scalar: str) -> str:
  """A YAML value on one line, without the quotes that a colon in it calls for."""
  text = UNPRINTABLE.sub("", scalar).strip()
  if text.startswith(("'", '"')):
    with contextlib.suppress(yaml.YAMLError, ValueError, OverflowError):
      if isinstance(value := yaml.safe_load(text), str):
        text = UNPRINTABLE.sub("", value.encode(errors="ignore").decode())
  return " ".join(text.split())
