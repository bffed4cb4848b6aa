"""Reads lyrics from plain text, LRC and subtitle files, and reduces them to words and section tags.

The model reads any bracket as a tag, so timestamps and metadata have to go.
"""

import io
import re
from pathlib import Path

from ace_tiny.errors import BadInput
from ace_tiny.prompt import MAX_CHARACTERS
from ace_tiny.system.text_files import read_text

MAX_BYTES = 1 << 20
SUBTITLE_FORMATS = "srt,webvtt,ass"
CUE = re.compile(r"\d ?--> ?\d+:\d\d|^Dialogue: ?(Marked=)?\d+,", re.MULTILINE)
MARKUP = ("{\\rtf", "<?xml", "<tt ", "<!doctype", "<html")
SECTION = re.compile(
  r"\[ ?(intro|verse|pre|post|chorus|hook|refrain|bridge|break|build|drop|solo|interlude|instrumental|outro)", re.IGNORECASE
)
TIME = r" ?(\d{1,3}):(\d\d?)(?:[.,:](\d{1,3}))?(?:\.(\d{1,3}))? ?"  # With all four parts, the first is hours.
LINE_STAMP = re.compile(rf"\[{TIME}\]")
LINE_STAMPS = re.compile(rf"(?:\[{TIME}\]\s*)*")
WORD_STAMP = re.compile(rf"[\[<]{TIME}[\]>]")
ID_TAG = re.compile(r"\[(#|\w+ ?:).*\]")
SINGER = re.compile(r"\A(?:[MFD]|v\d+): ?")
LRC = re.compile(rf"^[ \t]*\[(?:{TIME}\]|(?:ti|ar|al):)", re.MULTILINE)


def read_lyrics(path: Path) -> str:
  """Reads plain text, LRC or subtitles, whatever the file's name."""
  return parse_lyrics(read_text(path, MAX_BYTES), path)


def parse_lyrics(text: str, path: Path) -> str:
  """The lyrics in a file's text. `path` is for messages."""
  if text.lstrip().lower().startswith(MARKUP):
    raise BadInput(f"{path} is rich text or XML. Save the lyrics as plain text, LRC or SRT.")
  try:
    lyrics = without_timing(_subtitle_words(text) if CUE.search(text) else text).strip()
  except BadInput as error:
    raise BadInput(f"{path}: {error}") from error
  if len(lyrics) > MAX_CHARACTERS:
    raise BadInput(f"{path} is longer than the limit of {MAX_CHARACTERS:,} characters. Check that it is the right file.")
  return lyrics


def without_timing(text: str) -> str:
  """LRC becomes its lines in the order of their times, each once for every stamp that it has. Other text stays as it is."""
  if not LRC.search(text):
    return text

  timed: list[tuple[float, str]] = []
  lines: list[str] = []  # Those with no stamp, such as section tags, go with the next that has one.
  for line in map(str.strip, text.splitlines()):
    if ID_TAG.fullmatch(line) and not (LINE_STAMP.match(line) or SECTION.match(line)):
      continue
    words = LINE_STAMPS.sub("", line, count=1)
    lines.append(" ".join(SINGER.sub("", WORD_STAMP.sub("", words)).split()))
    if stamps := LINE_STAMP.findall(line.removesuffix(words)):
      passage, lines = "\n".join(lines), []
      timed += [(_seconds(*stamp), passage) for stamp in stamps]

  passages = [passage for _, passage in sorted(timed, key=lambda pair: pair[0])] + lines
  if sum(map(len, passages)) > MAX_CHARACTERS:
    raise BadInput(f"With their repeats the lyrics are longer than the limit of {MAX_CHARACTERS:,} characters. Shorten them.")
  return re.sub(r"\n{3,}", "\n\n", "\n".join(passages)).strip()


def _seconds(first: str, second: str, third: str, fourth: str) -> float:
  if fourth:
    return 3600 * int(first) + 60 * int(second) + float(f"{third}.{fourth}")
  return 60 * int(first) + float(f"{second}.{third}")


def _subtitle_words(text: str) -> str:
  import av  # Late, since few lyrics are subtitles.
  from av.subtitles.subtitle import AssSubtitle

  try:
    with av.open(io.BytesIO(text.lstrip().encode()), "r", options={"format_whitelist": SUBTITLE_FORMATS}) as file:
      cues = [cue for packet in file.demux(file.streams.subtitles[0]) for cue in packet.decode()]
  except av.FFmpegError as error:
    raise BadInput("It is not whole SRT, WebVTT or ASS. Save the lyrics as plain text.") from error
  lines = [line for cue in cues if isinstance(cue, AssSubtitle) for line in cue.dialogue.decode().splitlines()]
  return "\n".join(filter(None, (line.strip(" ♪♫") for line in lines)))
