import numpy as np
import pytest
import soundfile

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.music.gesture_sounds import VOICES, synthesise
from composer.music.roles import ROLES
from composer.music.score import MusicTarget, read_score, shipped_scores

SCORE = """
version = 1
start = "Calm"
bpm = 90

[roles]
Chorus = "big"
drop = "bass drop"

[stingers]
bell = "bell.wav"

[states.boss-fight]
caption = "métal"
role = "DROP"
bpm = 180
stinger = "bell"

[states.calm]
key = "C major"
"""


def read(folder, text, prompt=Prompt("ambient", language="en"), encoding="utf-8"):  # noqa: B008
  soundfile.write(folder / "bell.wav", np.full(800, 0.1), 8000)
  (folder / "score.toml").write_bytes(text.encode(encoding))
  return read_score(str(folder / "score.toml"), prompt, ROLES)


@pytest.mark.parametrize(
  "text", [SCORE, "\ufeff" + SCORE.replace("\n", "\r\n"), SCORE.replace("90", '"90"')], ids=["clean", "from Notepad", "quoted"]
)
def test_a_state_falls_back_on_the_score_and_then_on_the_command_line(tmp_path, text):
  score = read(tmp_path, text)
  assert score.opening == MusicTarget(Prompt("ambient", language="en", bpm=90, keyscale="C major"), "auto", "calm")
  assert score.state("Boss Fight") == (MusicTarget(Prompt("métal", language="en", bpm=180), "drop", "boss-fight"), "bell")
  assert (score.roles["chorus"], score.roles["verse"], score.stinger("bell").shape) == ("big", ROLES["verse"], (4800, 2))


@pytest.mark.parametrize(
  ("old", "new", "cause"),
  [
    ("caption =", "captoin =", "captoin"),
    ("bpm = 180", "bpm = 1800", "1800"),
    ("bpm = 90", 'bpm = "fast"', "bpm"),
    ('"DROP"', '"solo"', "no role 'solo'"),
    ('stinger = "bell"', 'stinger = "gong"', "no stinger 'gong'"),
    ("bell.wav", "gone.wav", "gone.wav"),
    ("bell.wav", r"bell\u0000.wav", "null byte"),
    pytest.param("bpm = 90", "bpm = " + "9" * 5000, "digits", id="a long number"),
    ('"Calm"', '"storm"', "no state 'storm'"),
    ("states.calm", "states.Boss_Fight", "differ only in case"),
    ("version = 1", "version = 2", "Upgrade"),
    ("[roles]", "[roles", "line 6"),
  ],
)
def test_a_mistake_is_refused_by_name(tmp_path, old, new, cause):
  with pytest.raises(BadInput, match=rf"score.toml.*{cause}"):
    read(tmp_path, SCORE.replace(old, new))


def test_a_score_needs_a_caption_from_somewhere(tmp_path):
  with pytest.raises(BadInput, match="no caption"):
    read(tmp_path, SCORE, prompt=None)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_score_as_notepad_saves_it(tmp_path, encoding):
  assert read(tmp_path, SCORE, encoding=encoding).state("Boss Fight")[0].prompt.caption == "métal"


def test_the_shipped_scores_stand_alone():
  assert shipped_scores() == ["adventure", "focus", "stream"]
  assert all(len(read_score(name, None, ROLES).states) >= 4 for name in shipped_scores())


@pytest.mark.parametrize("name", VOICES)
def test_a_stinger_is_audible_and_starts_and_ends_at_zero(name):
  pcm = synthesise(VOICES[name])
  assert 0.1 < np.abs(pcm).max() <= 0.5 and not pcm[[0, -1]].any()
