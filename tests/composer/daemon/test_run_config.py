import numpy as np
import pytest
import soundfile

from ace_tiny.errors import BadInput
from composer.daemon.run_config import read_reference, read_source


def recording(path, times_s, gains, rate=22_050):
  time_s = np.arange(round(times_s[-1] * rate)) / rate
  soundfile.write(path, 0.3 * np.sin(2 * np.pi * 440 * time_s) * np.interp(time_s, times_s, gains), rate)
  return path


def test_a_source_loses_its_fade_out_but_not_what_follows_a_pause(tmp_path):
  source = read_source(recording(tmp_path / "in.wav", [0, 3, 3.1, 6, 6.1, 20, 26, 30], [1, 1, 0, 0, 1, 1, 0, 0]))
  assert 20 < len(source) / 48_000 < 23


def test_a_source_that_ends_at_full_level_is_kept_to_its_last_sample(tmp_path):
  assert len(read_source(recording(tmp_path / "in.wav", [0, 1.01], [1, 1], 48_000))) == 48_480


@pytest.mark.parametrize(("times_s", "gains", "cause"), [([0, 5], [0, 0], "silent"), ([0, 0.05], [1, 1], "too short")])
def test_a_source_with_nothing_to_go_on_from_is_refused(tmp_path, times_s, gains, cause):
  with pytest.raises(BadInput, match=cause):
    read_source(recording(tmp_path / "in.wav", times_s, gains))


@pytest.mark.parametrize("seconds", [2, 45])
def test_a_reference_of_any_length_becomes_30_s(tmp_path, seconds):
  assert read_reference(recording(tmp_path / "in.wav", [0, seconds], [1, 1])).shape == (30 * 48_000, 2)
