from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from ace_tiny.errors import BadInput
from composer.backends.identity_file import Identity, read_identity

SAMPLE = Path(__file__).with_name("version_1.safetensors")


def test_a_file_of_version_1_opens():
  identity = read_identity(SAMPLE)
  assert (identity.prompt.bpm, identity.prompt.keyscale, identity.roles) == (112, "A minor", {"plain": ""})
  windows = ["repaint.1000", "repaint.500", "repaint.750", "text2music.750"]
  assert sorted(identity.rows) == ["lyric", *(f"text.plain.{window}" for window in windows), "timbre"]


@pytest.mark.parametrize(
  ("damage", "cause"),
  [
    (lambda content: b"", "not a whole identity"),
    (lambda content: content[:-9], "not a whole identity"),
    (lambda content: content[:-4] + np.float32("nan").tobytes(), "not finite"),
    (lambda content: content.replace(b'"version":"1"', b'"version":"9"'), "Upgrade"),
    (lambda content: content.replace(b'"timbre"', b'"timber"'), "timbre"),
    (lambda content: safetensors.numpy.save({"latents": np.zeros(3)}), "other tensors"),
  ],
)
def test_anything_else_is_refused(damage, cause):
  with pytest.raises(BadInput, match=cause):
    Identity.from_bytes(damage(SAMPLE.read_bytes()))
