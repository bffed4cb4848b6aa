"""The files beside a clip. `song.txt` holds lyrics for the official trainer, and a caption for most others."""

import logging
import re
from pathlib import Path

from ace_tiny.lyrics import SECTION, read_lyrics
from ace_tiny.prompt import INSTRUMENTAL
from ace_tiny.text import read_text
from ace_tiny.training.metadata import MAX_BYTES, Tags, read_sidecar, tags_of

log = logging.getLogger(__name__)

TIMED = (".vtt", ".srt", ".lrc")
CAPTIONS = ("_prompt.txt", ".caption.txt")
LYRICS = ("_lyrics.txt", ".lyrics.txt")
ENDINGS = (*TIMED, ".json", ".txt", *CAPTIONS, *LYRICS)  # The later ones win.
MIN_SUNG_LINES, MAX_SUNG_CHARACTERS = 4, 70  # the shape of lyrics that have no tags
TAG_LINE = re.compile(r"\[[^\[\]]*\]")
# Captions are made of such words, and songs seldom have them.
MUSIC_TERM = re.compile(
  r"\b(bpm|tempo|genre|mood|style|track|(major|minor) key|instrument(al)?|vocal(ist)?|singer|rapper|choir|melod(y|ic)|"
  r"harmon(y|ies)|chord|riff|groove|rhythm|reverb|arpeggio|production|acoustic|electr(ic|onic)|analog|distorted|piano|guitar|"
  r"bass(line)?|drum|percussion|snare|hi.hat|synth\w*|pad|strings|violin|cello|brass|trumpet|sax(ophone)?|flute|organ|vinyl|"
  r"orchestra(l)?|ambient|jazz|pop|hip.hop|lo.?fi|boom bap|techno|edm|funk|folk|metal|punk|indie|reggae|ballad|classical|"
  r"cinematic|atmospher(e|ic)|upbeat|energetic|mellow|melanchol(y|ic)|dreamy|calm|chill|relax(ed|ing))s?\b",
  re.IGNORECASE,
)


def with_sidecars(listed: Tags, sidecars: list[tuple[str, Path]]) -> Tags:
  """What a table lists for a clip, and its sidecars over that. Lyrics in a table or JSON may have been edited, so they stay."""
  tags, endings, lyrics = dict(listed), {ending for ending, _ in sidecars}, Tags()
  for ending, path in sidecars:
    if ending == ".json":
      tags |= read_sidecar(path)
    elif ending in LYRICS:
      tags |= tags_of({"lyrics": read_lyrics(path)}, str(path))
    elif ending in TIMED:
      lyrics |= tags_of({"lyrics": read_lyrics(path)}, str(path))
    elif ending in CAPTIONS:
      tags |= tags_of({"caption": read_text(path, MAX_BYTES)}, str(path))
  given = dict(tags)
  for path in (path for ending, path in sidecars if ending == ".txt"):
    if _holds_lyrics(path, endings, given):
      lyrics |= tags_of({"lyrics": read_lyrics(path)}, str(path))
    else:
      tags |= tags_of({"caption": read_text(path, MAX_BYTES)}, str(path))
  return tags | lyrics if tags.get("lyrics", INSTRUMENTAL) == INSTRUMENTAL else tags


def _holds_lyrics(path: Path, endings: set[str], given: Tags) -> bool:
  """What is given elsewhere tells what is left for `song.txt` to hold, and else its text does."""
  text = read_lyrics(path)
  if "caption" in given:
    return bool(text.split() != given["caption"].split())
  lines = [line.strip() for line in text.splitlines() if line.strip()]
  is_timed = text != read_text(path, MAX_BYTES).strip()
  is_tagged = any(TAG_LINE.fullmatch(line) or (len(lines) > 1 and SECTION.match(line)) for line in lines)
  if is_timed or is_tagged or text == given.get("lyrics") or not endings.isdisjoint(CAPTIONS):
    return True
  if len(lines) < 2 or not endings.isdisjoint(LYRICS):
    return False
  sung = sum(len(line) <= MAX_SUNG_CHARACTERS and not MUSIC_TERM.search(line) for line in lines)
  is_lyrics = len(lines) >= MIN_SUNG_LINES and 2 * sung > len(lines)
  kind, other = ("lyrics", ".caption.txt") if is_lyrics else ("a caption", ".lyrics.txt")
  log.info("%s is read as %s. If that is wrong, end its name with %s.", path, kind, other)
  return is_lyrics
