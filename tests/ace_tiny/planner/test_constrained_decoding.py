"""Constrained decoding, fed by a model that follows a script and by one that answers at random."""

import re

import numpy as np
import pytest

from ace_tiny.planner.generation import DescriptionDecoder, TokenSampler
from tests.ace_tiny.planner.oracle import TOKENIZER, ids

BLOCK = re.compile(
  r"<think>\nbpm: (\d+)\ncaption:.*\nduration: (\d+)\nkeyscale: ([A-G][#b♯♭]? m(?:aj|in)or)\nlanguage: ([a-z]{2,3}|unknown)\n"
  r"timesignature: ([2346])\n</think>.*",
  re.DOTALL,
)


def decode(planner, model, given=(), seed=0):
  """The fields, what the model was given to read, and the room that was set aside for it."""
  decoder = DescriptionDecoder(planner.tokens, TokenSampler(1, 0, 1, np.random.default_rng(seed)), dict(given), True, 80)
  reply = decoder.reply()
  read = list(next(reply))
  try:
    while True:
      read += reply.send(model(read).astype(np.float32))
  except StopIteration as end:
    return end.value, read, decoder.max_tokens


@pytest.mark.parametrize(
  ("written", "caption"),
  [
    ("slow jazz", "slow jazz"),
    ("slow jazz with\n  brushes", "slow jazz with brushes"),
    ("'a hymn: it''s slow'", "a hymn: it's slow"),
  ],
)
def test_what_a_trained_model_would_write_is_read_back(planner, monkeypatch, written, caption):
  monkeypatch.setattr("ace_tiny.planner.generation.CAPTION_TOKENS", 40)
  script = ids(
    f"<think>\nbpm: 83\ncaption: {written}\nduration: 188\nkeyscale: F♯ minor\nlanguage: fr\ntimesignature: 3\n</think>"
    "\n\n# Lyric\n[Verse]\nl'été\n<|im_end|>"
  )
  fields, read, _ = decode(planner, lambda read: 100 * np.equal(planner.tokens.prose, script[len(read)]), {"bpm": 83})
  metadata = {"duration": "188", "keyscale": "F♯ minor", "language": "fr", "timesignature": "3"}
  assert fields == metadata | {"caption": caption, "lyrics": "[Verse]\nl'été"} and read == script[:-1]


@pytest.mark.parametrize("seed", range(12))
def test_whatever_the_logits_the_reply_is_well_formed(planner, seed):
  random, marks = np.random.default_rng(seed), np.array(planner.tokens.prose) >= ids("<|endoftext|>")[0]
  fields, read, room = decode(planner, lambda _: random.normal(0, 3, len(marks)) + 20 * marks * (seed % 2), seed=seed)
  block = BLOCK.fullmatch(TOKENIZER.decode(read, skip_special_tokens=False))
  assert block.groups() == tuple(fields[name] for name in ("bpm", "duration", "keyscale", "language", "timesignature"))
  assert 30 <= int(fields["bpm"]) <= 300 and 10 <= int(fields["duration"]) <= 600 and len(read) <= room
  assert [token for token in read if token not in planner.tokens.text] == ids("<think></think>")
  assert "\n" not in fields["caption"] and not re.search("[\0\x1b\ufffd]", "".join(fields.values()))


def test_a_cut_in_what_the_planner_writes_is_told(planner, caplog):
  [word, *_] = ids("a")
  decode(planner, lambda _: 100.0 * (np.arange(len(planner.tokens.prose)) == word))
  assert ["caption is cut" in caplog.text, "lyrics are cut at its limit of 80" in caplog.text] == [True, True]
