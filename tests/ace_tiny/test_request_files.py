import json
import math

import pytest

from ace_tiny import BadInput, Request
from ace_tiny.request import FIELDS, RANGES
from ace_tiny.request_files import parse_requests, request_json

CLEAN = Request("café", "la\nla", bpm=120, duration=8, timesignature="4", audio_codes="1,2", task_type="cover-nofsq")
TEXT = request_json(CLEAN).decode()


def parse(**fields):
  [request] = parse_requests(json.dumps(fields))
  return request


@pytest.mark.parametrize(
  "data",
  [
    TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    TEXT.encode("utf-16"),
    TEXT.encode("cp1252"),
    f"[{TEXT}]",
    TEXT.replace("\\n", "\r\n"),
    TEXT.replace('"bpm": 120', '"BPM": "120", "seed": null, "solver": ""').replace("task_type", "Task Type"),
    TEXT.replace("120", "120.0").replace('"4"', "4").replace('"1,2"', "[1, 2]").replace("cover-nofsq", "Cover_NoFSQ"),
  ],
)
def test_a_file_as_people_save_it(data):
  assert parse_requests(data) == [CLEAN]


def test_hints_are_spelt_as_the_planner_spells_them():
  want = Request(keyscale="Bb minor", vocal_language="fr")
  assert parse(keyscale=" bb\xa0MINOR", vocal_language="Ｆr. ", timesignature="n/a") == want
  assert parse(keyscale="AM").keyscale == "AM"


def test_every_field_at_its_default_is_an_empty_request():
  assert parse(**{name: field.default for name, field in FIELDS.items()}) == Request()


def test_the_words_of_the_command_line():
  words = {"key": "bb minor", "language": "FR", "time_signature": 3, "task": "cover"}
  want = Request(keyscale="Bb minor", vocal_language="fr", timesignature="3", task_type="cover")
  assert Request(**words) == parse(**words) == want and (want.key, want.language) == ("Bb minor", "fr")
  with pytest.raises(BadInput, match="disagree"):
    Request(key="A minor", keyscale="C major")


def test_minus_one_is_automatic():
  assert parse(duration=-1, bpm="-1") == parse(duration=-1.0) == Request()


def test_the_names_of_the_official_app():
  assert parse(infer_method="sde", instrumental=True, thinking=True) == Request(lyrics="[Instrumental]", solver="sde")
  assert parse(infer_method="ode", instrumental=False) == Request(solver="euler")
  assert parse(description="a hymn", language="la", think=True) == Request("a hymn", vocal_language="la")
  assert parse(audio_codes="<|audio_code_7|><|audio_code_63999|>").codes() == [7, 63999]


@pytest.mark.parametrize(
  ("fields", "message"),
  [
    ({"captoin": "x"}, "`captoin` is not a field.*nearest is `caption`"),
    ({"vocal_lang": "en"}, "nearest is `vocal_language`"),
    ({"steps": 8}, "nearest is `inference_steps`"),
    ({"batch_size": 3}, "nearest is `synth_batch_size`"),
    ({"lego": "bass"}, "nearest is `track`"),
    ({"bpm": 301}, "`bpm` is 301.*30 to 300.*nearest is 300"),
    ({"bpm": 29}, "nearest is 30"),
    ({"bpm": 99.5}, "`bpm`.*whole number"),
    ({"bpm": True}, "`bpm`.*whole number"),
    ({"bpm": False}, "`bpm`.*whole number"),
    ({"duration": 600.1}, "`duration`.*nearest is 600"),
    ({"duration": -3}, "`duration`.*above 0"),
    ({"shift": -1}, "`shift`.*leave the field out"),
    ({"duration": math.nan}, "`duration`.*finite"),
    ({"task_type": "repiant"}, "`task_type`.*nearest is repaint"),
    ({"caption": ["x"]}, "`caption`.*must be text"),
    ({"instrumental": "perhaps"}, "`instrumental`.*true or false"),
    ({"mp3_bitrate": 200}, "nearest is 192"),
    ({"audio_codes": "1,64000"}, "`audio_codes` holds '64000'"),
    ({"audio_codes": "1," * 3001}, "limit is 600 s"),
    ({"custom_timesteps": "0.5,0.7,0"}, "`custom_timesteps`.*fall"),
    ({"custom_timesteps": "1,nan,0"}, "`custom_timesteps`"),
    ({"infer_method": "sde", "solver": "euler"}, "disagree"),
    ({"bpm": 90, "BPM": 91}, "given twice"),
  ],
)
def test_a_mistake_is_refused_by_name(fields, message):
  with pytest.raises(BadInput, match=message):
    parse(**fields)


def test_every_number_has_a_range():
  assert {name for name, field in FIELDS.items() if field.type in (int, float)} - set(RANGES) == {"mp3_bitrate"}


@pytest.mark.parametrize(
  "data", [b"", b"[]", b"[1]", b"{caption: 1}", b"\xff", b"[" * 100_000, b'{"seed": 1' + b"0" * 5000 + b"}"]
)
def test_what_is_no_request_is_refused(data):
  with pytest.raises(BadInput, match="caption"):
    parse_requests(data)
