import pytest

from ace_tiny import BadInput, Request
from ace_tiny.cli.options import prompt_fields

WORDS = "Café lights along the road\nRock & roll"
FILES = {
  "plain": f"{WORDS}\n",
  "spaces": WORDS.replace("\n", " \t\n") + " ",
  "lrc": "[ti:Road [Live]]\n[ar:Nobody]\n[offset:0]\n[length: 03:20]\n[#note]\n\n[00:01.50]Café lights along the road\n"
  "[00:04.20] Rock & roll\n[00:09.00]\n",
  "lrc_stamps": "[1:00:00.5]Rock & roll\n[0:59:999]Café lights along the road",
  "lrc_words": "[00:01.50]v1: <00:01.50>Ca<00:01.80>fé <00:02.00> lights along the road<00:03.00>\n"
  "[00:04]Rock [00:04.5]& [00:05]roll[00:06]",
  "lrc_unsynced": f"[ti:Road]\n[by:me]\n{WORDS}",
  "srt": "1\n00:00:01,500 --> 00:00:04,000\n<i>Café lights along the road</i>\nRock & roll\n",
  "vtt": "WEBVTT\n\nNOTE mine\n\nfirst\n00:01.500 --> 00:04.000 align:start\n<v Ann>Café <00:00:02.000>lights <00:00:03.000>"
  "along the road</v>\n\nsecond\n00:04.200 --> 00:06.000\n♪ Rock &amp; roll ♪\n",
  "ass": "[Script Info]\nScriptType: v4.00+\n\n[Events]\nFormat: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, "
  "Effect, Text\nDialogue: 0,0:00:01.50,0:00:04.00,Default,,0,0,0,,{\\k20}Café {\\k30}lights along the road\\NRock & roll\n",
}


def from_file(folder, text, encoding="utf-8"):
  (path := folder / "song.txt").write_text(text, encoding, newline="\r\n")
  return prompt_fields({"lyrics_file": path})["lyrics"]


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_its_words(tmp_path, kind):
  assert from_file(tmp_path, FILES[kind], "utf-16") == WORDS


def test_a_repeated_line_comes_at_each_of_its_times_with_its_tag(tmp_path):
  lrc = "[ar:X]\n[Verse 1: X]\n[00:01]one\n[Chorus: All]\n[00:30.00][00:10.00]again\n[00:15]\n[00:20][Bridge] two"
  want = "[Verse 1: X]\none\n[Chorus: All]\nagain\n\n[Bridge] two\n[Chorus: All]\nagain"
  assert from_file(tmp_path, lrc) == want
  assert Request(lyrics=lrc).lyrics == prompt_fields({"lyrics": lrc, "lyrics_file": None})["lyrics"] == want


def test_other_brackets_and_times_stay(tmp_path):
  text = "[Intro: piano]\n[0:00 - 0:15]\n[Mood: calm]\n\n\nM: at  10:30 <3\n1 --> 2"
  assert from_file(tmp_path, text, "utf-16") == Request(lyrics=text).lyrics == text


@pytest.mark.parametrize(
  ("text", "cause"),
  [
    ("[ti:Road]\n[00:01.00]\n", "empty of words"),
    ("[00:01]" * 1000 + "la " * 1000, "With their repeats"),
    ("{\\rtf1\\ansi la la}", "rich text"),
    ('<tt xmlns="http://www.w3.org/ns/ttml"><p>la</p></tt>', "XML"),
    ("la\n00:01 --> 00:02\nla", "not whole SRT"),
  ],
)
def test_what_holds_no_lyrics_is_refused(tmp_path, text, cause):
  with pytest.raises(BadInput, match=rf"song\.txt.*{cause}"):
    from_file(tmp_path, text)
