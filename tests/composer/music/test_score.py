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


def test_a_time_in_a_caption_is_left_as_it_is(tmp_path):
  for quote in ('"', "'", '"""', "'''"):
    text = SCORE.replace('"métal"', f"{quote}meet at = 18:30{quote}")
    assert read(tmp_path, text).state("boss fight")[0].prompt.caption == "meet at = 18:30"


LEVELS = """intensity = [
  { from = 0.7, state = "Boss Fight", layer = "choir" },
  { from = 0.1, state = "calm" },
  { from = 0.4, layer = "drums,", role = "chorus" },
]
"""


def test_intensity_chooses_a_state_and_adds_layers_and_takes_them_back(tmp_path):
  score = read(tmp_path, LEVELS + SCORE)
  target, heard = score.opening, []
  for intensity in (0.4, np.float32(0.7).item(), 1, 0.5, 0):
    target, stinger = score.at_intensity(score.intensity.level(intensity), target)
    heard.append((target.state, target.role, target.prompt.caption, stinger))
  assert heard == [
    ("calm", "chorus", "ambient, drums", None),
    ("boss-fight", "drop", "métal, drums, choir", "bell"),
    ("boss-fight", "drop", "métal, drums, choir", None),
    ("calm", "chorus", "ambient, drums", None),
    ("calm", "auto", "ambient", None),
  ]


def test_intensity_picks_roles_by_default_and_a_wobble_changes_nothing(tmp_path):
  score = read(tmp_path, SCORE)
  level, roles = None, []
  for intensity in (0, 0.49, 0.5, 0.49, 0.51, 0.47, 1):
    level = score.intensity.level(intensity, level)
    roles.append(score.at_intensity(level, score.opening)[0].role)
  assert roles == ["intro", "verse", "prechorus", "prechorus", "prechorus", "verse", "chorus"]


MIDI = """
[midi]
channel = 2
middle_c = "C3"
notes = { "C#3" = "Boss Fight", Bb2 = "bell", 40 = 0.25, 41 = "intensity" }
controllers = { CC7 = "gain", 74 = "lowpass", 20 = "calm" }
"""


def test_midi_messages_become_steering(tmp_path):
  mapped, default = read(tmp_path, SCORE + MIDI).midi, read(tmp_path, SCORE).midi
  for midi, message, fields in [
    (mapped, "91 3d 40", {"state": "boss-fight"}),
    (mapped, "91 3a 01", {"event": "bell"}),
    (mapped, "91 28 7f", {"intensity": 0.25}),
    (mapped, "91 29 7f", {"intensity": 1}),
    (mapped, "b1 07 40", {"gain_db": pytest.approx(-11.9, abs=0.05)}),  # as General MIDI's table gives it
    (mapped, "b1 4a 7f", {"lowpass_hz": 20_000}),
    (mapped, "b1 14 7f", {"state": "calm"}),
    (mapped, "c1 01", {"state": "calm"}),
    (default, "9f 3d 40", {"state": "calm"}),
    (default, "b0 01 00", {"intensity": 0}),
    *((mapped, ignored, None) for ignored in ("90 3d 40", "91 3d 00", "81 3d 40", "b1 14 00", "b1 01 40", "c1 02", "f8")),
  ]:
    assert midi.fields(bytes.fromhex(message)) == fields, message


@pytest.mark.parametrize(
  ("old", "new", "cause"),
  [
    ('middle_c = "C3"', "", "differ on which note C#3"),
    ("40 =", "61 =", "61 is mapped twice"),
    ("74 =", "128 =", "not a MIDI controller"),
    ("0.25", "25", "Use 0 to 1"),
    ('"gain"', '"pan"', "no state, fader or stinger 'pan'"),
    ("from = 0.7", "from = 70", "<= 1"),
    ("from = 0.7", "from = 0.4", "two levels"),
  ],
)
def test_a_mistake_in_a_map_is_refused_by_name(tmp_path, old, new, cause):
  with pytest.raises(BadInput, match=cause):
    read(tmp_path, (LEVELS + SCORE + MIDI).replace(old, new))
