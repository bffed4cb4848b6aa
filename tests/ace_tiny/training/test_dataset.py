"""Captions as people and other trainers store them."""

import json
from pathlib import Path

import pytest

from ace_tiny import BadInput
from ace_tiny.training.dataset import find_clips

TAGS = {"caption": "Calm, slow piano", "bpm": 90, "keyscale": "F# minor"}


def tags_with(folder, files):
  for name, text in {"Café.WAV": "", **files}.items():
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
  return {clip.name: clip.tags for clip in find_clips(folder).clips}


@pytest.mark.parametrize(
  "files",
  [
    {"metadata.csv": 'file,caption,bpm,key\nCafé.WAV,"Calm, slow piano",90,F# minor\n'},
    {"My songs.CSV": "\ufeffMy songs;;\r\n\r\nFile Name;Description;Tempo;Key;\r\ncafé;Calm, slow piano;90,0;F#m;\r\n;;;;\r\n"},
    {"list.tsv": "path\tprompt\tBPM\tkeyscale\tlyrics\nC:\\Music\\Cafe\u0301.wav\tCalm, slow piano\t90 BPM\tf# min\tN/A\n"},
    {"dataset.json": json.dumps({"metadata": {"name": "mine"}, "samples": [{"audio_path": "/elsewhere/Café.WAV"} | TAGS]})},
    {"metadata.csv": "file;caption;bpm;key\r\nCafé.WAV;Calm, slow piano;90;F#m\r\n".encode("cp1252")},
    {"Café.json": json.dumps(TAGS).encode("utf-16")},
    {"café.wav.tags.JSON": json.dumps({"typed": TAGS})},
    {"metadata.jsonl": json.dumps({"file_name": "Café.WAV"} | TAGS) + "\n\n"},
    {"metadata.json": json.dumps({"Café.WAV": TAGS})},
    {"Café_prompt.txt": "Calm,\xa0slow piano", "metadata.csv": "audio|bpm|key\n./Café.WAV|9.0E+01|F#m"},
    {"café.json": json.dumps(TAGS | {"caption": "overruled"}), "Café.CAPTION.TXT": "\ufeffCalm, slow piano\r\n"},
    {"café.json": json.dumps(TAGS), "Café.TXT": "\ufeffCalm, slow piano\r\n"},
  ],
)
def test_every_spelling_gives_the_same_tags(tmp_path, files):
  assert tags_with(tmp_path, files) == {"Café.WAV": TAGS}


SONG, UNTAGGED = "[Verse]\nLamps along the road", "Lamps along the road\nWe are rolling home\n\nSlow down\nWe are nearly there"
CAPTIONS = (
  "Slow blues with harmonica.\nSmoky, late night feel.",
  "zxqstyle\nhard rock, driving, loud",
  "Una canción lenta y triste con guitarra española.\nVoz femenina suave y percusión ligera.",
  "\n".join(["Una canción lenta y triste, con guitarra española, voz femenina suave y percusión ligera."] * 4),
)


@pytest.mark.parametrize(
  ("files", "tags"),
  [
    ({"Café.txt": SONG}, {"lyrics": SONG}),
    ({"Café.txt": UNTAGGED}, {"lyrics": UNTAGGED}),
    ({"Café.txt": "[Instrumental]"}, {"lyrics": "[Instrumental]"}),
    ({"Café.txt": "[00:01.00]la la"}, {"lyrics": "la la"}),
    ({"Café.txt": "la la", "Café.caption.txt": "jazz"}, {"lyrics": "la la", "caption": "jazz"}),
    ({"Café.txt": SONG, "Café.json": '{"caption": "jazz"}'}, {"lyrics": SONG, "caption": "jazz"}),
    ({"Café.txt": "la la", "Café.json": '{"caption": "jazz"}'}, {"lyrics": "la la", "caption": "jazz"}),
    ({"Café.txt": "la la", "set.csv": "file,caption\nCafé,jazz"}, {"lyrics": "la la", "caption": "jazz"}),
    ({"Café.txt": "jazz\n", "Café.caption.txt": "jazz"}, {"caption": "jazz"}),
    *(({"Café.txt": caption}, {"caption": caption}) for caption in CAPTIONS),
    ({"Café.txt": SONG, "Café.lyrics.txt": "la la"}, {"lyrics": "la la"}),
    ({"Café.txt": SONG, "set.csv": "file,lyrics\nCafé,edited"}, {"lyrics": "edited"}),
    ({"Café.txt": "[lofi] rain", "Café.lrc": "[ti:Road]\n[00:01.00]la la"}, {"lyrics": "la la", "caption": "[lofi] rain"}),
    (
      {"Café.txt": "Dusty boom bap,\nupright bass.\nLate at night."},
      {"caption": "Dusty boom bap,\nupright bass.\nLate at night."},
    ),
  ],
)
def test_song_txt_holds_lyrics_or_a_caption(tmp_path, files, tags):
  assert tags_with(tmp_path, files) == {"Café.WAV": tags}


@pytest.mark.parametrize("text", [SONG, CAPTIONS[0]])
def test_song_txt_is_read_once(tmp_path, monkeypatch, text):
  (tmp_path / "song.wav").touch()
  (tmp_path / "song.txt").write_text(text)
  opened, open_path = [], Path.open
  monkeypatch.setattr(Path, "open", lambda path, *args, **kwargs: opened.append(path.name) or open_path(path, *args, **kwargs))
  find_clips(tmp_path)
  assert opened == ["song.txt"]


@pytest.mark.parametrize(
  ("settings", "sample", "caption"),
  [
    ({"tag_position": "prepend"}, {}, "zxq, dusty"),
    ({"tag_position": "append"}, {}, "dusty, zxq"),
    ({"tag_position": "replace"}, {}, "zxq"),
    ({}, {"custom_tag": "own"}, "own, dusty"),
    ({}, {"caption": "", "genre": ""}, "zxq"),
    ({}, {"prompt_override": "genre"}, "zxq, hip hop"),
    ({"genre_ratio": 100}, {}, "zxq, hip hop"),
    ({"genre_ratio": 100}, {"prompt_override": "caption"}, "zxq, dusty"),
  ],
)
def test_the_official_data_set_gives_the_caption_that_its_trainer_uses(tmp_path, settings, sample, caption):
  sample = {"audio_path": "D:\\music\\Café.WAV", "caption": "dusty", "genre": "hip hop", "keyscale": "unknown"} | sample
  tags_with(tmp_path, {"set.json": json.dumps({"metadata": {"custom_tag": "zxq"} | settings, "samples": [sample]})})
  assert find_clips(tmp_path).clips[0].prompt({}, None).caption == caption


def test_a_trigger_word_joins_a_caption_from_anywhere(tmp_path):
  tags_with(tmp_path, {"set.csv": "file,custom_tag\nCafé,zxq"})
  [clip] = find_clips(tmp_path).clips
  assert (clip.prompt({"caption": "heard"}, None).caption, clip.prompt({}, "typed").caption) == ("zxq, heard", "zxq, typed")


def test_a_language_is_spelt_as_in_a_request(tmp_path):
  assert tags_with(tmp_path, {"metadata.csv": "file,language\nCafé.WAV,FR.\n"}) == {"Café.WAV": {"language": "fr"}}


@pytest.mark.parametrize(
  ("table", "cause"),
  [
    ("file,caption\nCafé.WAV,Calm, slow piano\n", "more cells than columns in line 2"),
    ('file,caption\nCafé.WAV,"Calm\n', "Check its quotes"),
    ("file,bpm\nCafé.WAV,fast\n", "In line 2 of .*: The tempo is 'fast'"),
    ("file,caption\nCafé.WAV,calm\nCafé.WAV,wild\n", "another caption"),
    ("file,caption\n,calm\n", "names no audio file"),
    ("Café.WAV,calm\n", "no header"),
    (bytes(range(256)), "is not text"),
  ],
)
def test_a_doubtful_table_is_refused(tmp_path, table, cause):
  with pytest.raises(BadInput, match=cause):
    tags_with(tmp_path, {"metadata.csv": table})


def test_what_is_given_wins_over_what_is_guessed(tmp_path):
  tags_with(tmp_path, {"Café.txt": "piano", "Café.lyrics.txt": "la la", "night_drive-2.flac": "", "._night.flac": ""})
  given, bare = find_clips(tmp_path).clips
  prompt = given.prompt({"caption": "guessed", "lyrics": "guessed", "bpm": 70}, "for all")
  assert (prompt.caption, prompt.lyrics, prompt.bpm) == ("piano", "la la", 70)
  assert [bare.prompt(*sources).caption for sources in (({}, None), ({"caption": "guessed"}, None))] == [
    "night drive 2",
    "guessed",
  ]


@pytest.mark.parametrize(
  "files",
  [
    {"set.csv": "file,caption,key,meter\nCafé,jazz,5,waltz\nCafé,jazz,000123,\nCafé,jazz,Various,\n"},
    {"Café.json": '{"caption": "jazz", "key": "000123"}'},
  ],
)
def test_a_key_that_is_none_is_left_out_with_one_warning(tmp_path, files, caplog):
  assert tags_with(tmp_path, files) == {"Café.WAV": {"caption": "jazz"}}
  [warning] = caplog.messages
  assert "is not a key" in warning


def test_a_video_beside_its_sound_is_left_out(tmp_path):
  files = {"café.MP4": "", "other.mp4": "", "set.csv": "file,caption\nCafé,jazz"}
  assert tags_with(tmp_path, files) == {"Café.WAV": {"caption": "jazz"}, "other.mp4": {}}
