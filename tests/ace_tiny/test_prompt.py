import pytest

from ace_tiny import BadInput, Request
from ace_tiny.cli.options import prompt_fields
from composer.music.score import ScoreSettings

KEYS = (
  "C; Am; AM; F#m; bb; Bbm; f# min; CMaj; G♭ major; C♯ Minor; E flat major; F-sharp minor; A minor.; D dorian; A harmonic minor; "
  "E minor pentatonic; C#/Db major; A minor / C major; A:min; key of G; 8A; 12B; 4m; fis-Moll; Es-Dur; H-Dur; ré mineur; "
  "Si bemolle maggiore; La menor; ля минор; C大调; 降B大调; ハ長調; 다장조; N/A"
)
TAKERS = {
  "request": lambda key: Request(keyscale=key),
  "flag": lambda key: prompt_fields({"keyscale": key, "lyrics_file": None}),
  "score or steer": lambda key: ScoreSettings(caption="jazz", key=key).over(None),
}


@pytest.mark.parametrize("taker", TAKERS)
def test_a_key_is_taken_in_any_spelling_and_nothing_else_is(taker):
  for key in KEYS.split("; "):
    TAKERS[taker](key)
  for wrong in ("banana", "a banana", "H major", "X minor", "minor", "C majr", "13A", "120", "bad", "dance", "C major\n- bpm: 1"):
    with pytest.raises(BadInput, match="is not a key"):
      TAKERS[taker](wrong)


def test_a_time_signature_counts_beats():
  for signature in ("4", "3/4", "6/8", "12 / 8", "2+2+3/8"):
    assert Request(timesignature=signature).timesignature == signature
  for wrong in ("banana", "0", "4/5", "120"):
    with pytest.raises(BadInput, match="is not a time signature"):
      Request(timesignature=wrong)
