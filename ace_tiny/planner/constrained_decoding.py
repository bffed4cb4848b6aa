"""Constrained decoding. A reply is a generator: it yields the tokens to append, and is sent the logits that follow them.

Tokens that are forced need no logits, so they pile up and go to the model together.
"""

import contextlib
import logging
import re
from collections.abc import Generator, Iterable, Mapping
from typing import TypeAlias, TypeVar

import numpy as np
import yaml

from ace_tiny.planner.prompts import Tokens
from ace_tiny.planner.sampling import TokenSampler
from ace_tiny.prompt import BPM_RANGE, LANGUAGES
from ace_tiny.units import Floats

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Reply: TypeAlias = Generator[list[int], Floats, Result]

# In the order of the reasoning block. The caption is free text.
LEGAL: dict[str, Iterable[object]] = {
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


def audio_codes(tokens: Tokens, sampler: TokenSampler, count: int) -> Reply[list[int]]:
  """It is sent the logits of the codes alone. The end may come neither sooner nor later, so it is never asked for."""
  codes: list[int] = []
  for _ in range(count):
    codes.append(sampler((yield [tokens.codes[code] for code in codes[-1:]])))
  return codes


class Description:
  """The reasoning block, and perhaps lyrics after it. It is sent the logits of `tokens.prose`."""

  def __init__(self, tokens: Tokens, sampler: TokenSampler, given: Mapping[str, object], caption: bool, lyric_tokens: int):
    self._tokens, self._sampler, self._caption_wanted, self._lyric_tokens = tokens, sampler, caption, lyric_tokens
    self._given = {name: tokens.encode(f" {value}\n") for name, value in given.items()}
    self._pending: list[int] = []
    self.most_tokens = FIELD_TOKENS + sum(map(len, self._given.values())) + caption * CAPTION_TOKENS + lyric_tokens

  def reply(self) -> Reply[dict[str, str]]:
    """Its result is the fields that were not given. Those that were are forced, so that the others can follow from them."""
    t, fields = self._tokens, {}
    self._pending += [t.think, *t.encode("\n")]
    for name, legal in LEGAL.items():
      if name == "caption" and not self._caption_wanted:
        continue
      self._pending += t.encode(f"{name}:")
      if name in self._given:
        self._pending += self._given[name]
      else:  # As in the official code, the language is never left to chance.
        fields[name] = yield from self._caption() if name == "caption" else self._one_of(legal, greedy=name == "language")
    self._pending.append(t.think_end)
    if self._lyric_tokens:
      fields["lyrics"] = yield from self._lyrics()
    return fields

  def _logits(self) -> Reply[Floats]:
    appended, self._pending = self._pending, []
    return (yield appended)

  def _one_of(self, legal: Iterable[object], greedy: bool) -> Reply[str]:
    """Down the tree of the values' tokens. Each ends its line, so none is the start of another."""
    left = {str(value): self._tokens.encode(f" {value}\n") for value in legal}
    while len(left) > 1:
      branches = sorted({ids[0] for ids in left.values()})
      taken = 0
      if len(branches) > 1:
        logits = (yield from self._logits())[branches]
        taken = int(logits.argmax()) if greedy else self._sampler(logits)
      self._pending.append(branches[taken])
      left = {value: ids[1:] for value, ids in left.items() if ids[0] == branches[taken]}
    [(value, rest)] = left.items()
    self._pending += rest
    return value

  def _caption(self) -> Reply[str]:
    """It goes on past the end of a line while the likeliest next token is an indent."""
    t, ids = self._tokens, list[int]()
    while len(ids) < CAPTION_TOKENS:
      logits = (yield from self._logits())[: len(t.text)]
      if t.decode(ids[-1:]).endswith("\n") and (caption := _unfolded(t.decode(ids))):
        if not t.decode([token := int(logits.argmax())]).startswith((" ", "\t")):
          return caption
      else:
        logits[t.encode("`")] = -np.inf
        token = self._sampler(logits)
      ids.append(token)
      self._pending.append(token)
    log.warning("The planner's caption is cut at its limit of %d tokens.", CAPTION_TOKENS)
    self._pending += t.encode("\n")
    return _unfolded(t.decode(ids))

  def _lyrics(self) -> Reply[str]:
    t, ids = self._tokens, list[int]()
    while len(ids) < self._lyric_tokens:
      logits = yield from self._logits()
      logits[len(t.text) : t.turn_end] = -np.inf
      if (token := self._sampler(logits)) == t.turn_end:
        break
      ids.append(token)
      self._pending.append(token)
    else:
      log.warning("The planner's lyrics are cut at its limit of %d tokens. Check how they end.", self._lyric_tokens)
    return LYRIC_HEADER.sub("", UNPRINTABLE.sub("", t.decode(ids))).strip()


def _unfolded(scalar: str) -> str:
  """A YAML value on one line, without the quotes that a colon in it calls for."""
  text = UNPRINTABLE.sub("", scalar).strip()
  if text.startswith(("'", '"')):
    with contextlib.suppress(yaml.YAMLError, ValueError, OverflowError):
      if isinstance(value := yaml.safe_load(text), str):
        text = UNPRINTABLE.sub("", value.encode(errors="ignore").decode())
  return " ".join(text.split())
