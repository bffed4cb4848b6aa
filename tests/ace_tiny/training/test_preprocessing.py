from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from ace_tiny.request import Request
from ace_tiny.training.dataset import Clip
from ace_tiny.training.preprocessing import Preprocessor
from tests import band


def test_only_gaps_are_filled_and_each_guess_is_made_once(tmp_path, monkeypatch):
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))
  soundfile.write(path := tmp_path / "song.wav", band.play("ballad", 124, 16, tonic=9)[0], band.RATE)
  replies = [Request(caption="heard", lyrics="la la", vocal_language="en", bpm=60)]
  monkeypatch.setattr(Preprocessor, "_planner", SimpleNamespace(understand=lambda *_: replies.pop()))
  monkeypatch.setattr(Preprocessor, "_has_planner", True)
  preprocessor = Preprocessor(
    SimpleNamespace(checkpoint=SimpleNamespace(fingerprint="weights"), audio_codes=SimpleNamespace(tokenize=lambda *_: [])),
    None,
    "",
  )
  latents, clip = SimpleNamespace(read=lambda: np.zeros(1)), Clip(path, "song", {"caption": "given"})

  assert (
    preprocessor.guess_tags(
      Clip(path, "song", {"caption": "a", "lyrics": "b", "bpm": 90, "keyscale": "C major"}), "hash", latents
    )
    == {}
  )
  for _ in range(2):
    prompt = clip.prompt(preprocessor.guess_tags(clip, "hash", latents), None)
    assert (prompt.caption, prompt.lyrics, prompt.language, prompt.keyscale) == ("given", "la la", "en", "A major")
    assert prompt.bpm == pytest.approx(124, abs=1) and preprocessor.computed == 2
