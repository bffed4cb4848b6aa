"""Reads a clip's caption, lyrics, tempo and key from the tables and sidecar files that people and other trainers write."""

import csv
import io
import json
import logging
import random
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ace_tiny import lyric_files
from ace_tiny.errors import BadInput
from ace_tiny.lyric_files import SECTION, read_lyrics, without_timing
from ace_tiny.prompt import INSTRUMENTAL, Prompt, plain_hint, require_key, require_time_signature
from ace_tiny.system.text_files import read_text

log = logging.getLogger(__name__)

MAX_BYTES = 32 << 20
TITLE_LINES = 20  # that may stand above a table's header
SEPARATORS = ",;\t|"
# Each field's names, in order of preference, without case, spaces or punctuation.
FIELD_NAMES = {
  "file": ("audiopath", "filename", "file", "filepath", "path", "audio", "audiofile"),
  "caption": ("caption", "prompt", "description", "text", "tags"),
  "lyrics": ("lyrics", "lyric", "rawlyrics"),
  "language": ("language", "vocallanguage"),
  "bpm": ("bpm", "tempo", "tempobpm"),
  "keyscale": ("keyscale", "key"),
  "timesignature": ("timesignature", "meter"),
  "custom_tag": ("customtag",),
  "tag_position": ("tagposition",),
}
TAG_POSITIONS = {"prepend": "{tag}, {caption}", "append": "{caption}, {tag}", "replace": "{tag}"}
GENRE_SEED = 42  # with which the official trainer picks the clips that train on their genre
BLANKS = ("", "n/a", "na", "#n/a", "null", "none", "nan", "-")
UNKNOWN = ("unknown", "auto", "?", "0")  # for a key or a time signature

# The endings of sidecar files. `song.txt` holds lyrics for the official trainer, and a caption for most others.
TIMED = (".vtt", ".srt", ".lrc")
CAPTIONS = ("_prompt.txt", ".caption.txt")
LYRICS = ("_lyrics.txt", ".lyrics.txt")
SIDECAR_ENDINGS = (*TIMED, ".json", ".txt", *CAPTIONS, *LYRICS)  # The later ones win.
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

Tags = dict[str, Any]  # those fields of a Prompt that are known, and perhaps a trigger word as `custom_tag`, with its position


class NotATable(BadInput):
  """The file names no audio files."""


def read_table(path: Path) -> list[tuple[str, Tags]]:
  """Reads a CSV or JSON table. Returns each row's audio file as it is written, and its tags."""
  records = _json_records(path) if path.suffix.lower().startswith(".json") else _csv_records(path)
  rows = []
  warnings: list[str] = []
  for where, record in records:
    file = _fields(record).get("file")
    tags = tags_of(record, where, warnings.append)
    if file:
      rows.append((file, tags))
    elif tags:
      raise BadInput(f"{where} names no audio file. Fill in its `file`, or delete it.")
  if warnings:
    log.warning("%s%s", warnings[0], f" So are {len(warnings) - 1} more in that table." if warnings[1:] else "")
  return rows


def tags_of(record: Mapping[str, Any], where: str, warn: Callable[[str], None] = log.warning) -> Tags:
  """Normalizes and checks a record.

  `warn` is told of a key or a time signature that is none. Such a cell often means something else, so it is left out.
  """
  try:
    return _checked_tags(record, lambda error: warn(f"In {where}: {error} It is left out."))
  except BadInput as error:
    raise BadInput(f"In {where}: ", *error.parts) from error


def typed_tags(record: Mapping[str, Any]) -> Tags:
  """As `tags_of`, for what someone has just typed and can correct, so every fault is refused."""

  def refuse(error: BadInput) -> None:
    raise error

  return _checked_tags(record, refuse)


def _checked_tags(record: Mapping[str, Any], on_left_out: Callable[[BadInput], None]) -> Tags:
  tags: Tags = {name: value for name, value in _fields(record).items() if name != "file"}
  if "language" in tags:
    tags["language"] = plain_hint(tags["language"])
  if "bpm" in tags:
    if not (number := re.fullmatch(r"(\d{1,4}(?:[.,]\d*)?(?:e\+?0?\d)?)\s*(?:bpm)?", tags["bpm"], re.IGNORECASE)):
      raise BadInput(f"The tempo is {tags['bpm']!r:.40}. Give a number, or leave it empty.")
    tags["bpm"] = round(float(number[1].replace(",", ".")))
  if beats := re.fullmatch(r"(\d+)(?:\s*/\s*\d+|[.,]0*)", tags.get("timesignature", "")):
    tags["timesignature"] = beats[1]
  if key := re.fullmatch(r"([A-Ga-g])([#b♯♭]?) ?(?:(m|(?i:min|minor))|M|(?i:maj|major))?", tags.get("keyscale", "")):
    tags["keyscale"] = f"{key[1].upper()}{key[2]} {'minor' if key[3] else 'major'}"

  for name, require in (("keyscale", require_key), ("timesignature", require_time_signature)):
    if tags.get(name, "").casefold() in UNKNOWN:
      del tags[name]
    try:
      require(tags.get(name))
    except BadInput as error:
      del tags[name]
      on_left_out(error)

  tags["lyrics"] = without_timing(tags.get("lyrics", ""))
  tags = {name: value for name, value in tags.items() if value}  # Other trainers write an unknown tempo as 0.
  if tags.get("tag_position", "prepend") not in TAG_POSITIONS:
    raise BadInput(f"`tag_position` is {tags['tag_position']!r:.40}. Use one of {', '.join(TAG_POSITIONS)}.")
  prompt_of(tags, "any")
  return tags


def prompt_of(tags: Tags, fallback: str) -> Prompt:
  """The prompt that the tags describe. `fallback` is the caption if the tags have neither one nor a trigger word."""
  fields = dict(tags)
  caption = fields.pop("caption", "")
  tag = fields.pop("custom_tag", "")
  position = fields.pop("tag_position", "prepend")
  if caption and tag:
    caption = TAG_POSITIONS[position].format(tag=tag, caption=caption)
  return Prompt(caption or tag or fallback, **fields)


def _column_key(name: str) -> str:
  return re.sub(r"[\W_]", "", name.casefold())


def _fields(record: Mapping[str, Any]) -> dict[str, str]:
  """The record's known fields that are not blank, as text under their own names."""
  values = {}
  for name, value in record.items():
    text = (", ".join(map(str, value)) if isinstance(value, list) else str(value)).replace("\xa0", " ").strip()
    if text.casefold() not in BLANKS:
      values[_column_key(name)] = text
  return {
    field: found[0] for field, names in FIELD_NAMES.items() if (found := [values[name] for name in names if name in values])
  }


def _parse_json(text: str, where: object) -> Any:
  try:
    return json.loads(text, strict=False)  # Lyrics are often pasted in with their line breaks.
  except (ValueError, RecursionError) as error:
    raise BadInput(f"{where} is not valid JSON: {error}. Correct it.") from error


def _json_records(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
  """A list of objects, alone or under `samples`; one object a line; or an object from file names to objects or captions."""
  text = read_text(path, MAX_BYTES)
  if path.suffix.lower() == ".jsonl":
    records = [_parse_json(line, f"Line {number} of {path}") for number, line in enumerate(text.split("\n"), 1) if line.strip()]
  else:
    records = _parse_json(text, path)

  settings = records.get("metadata") if isinstance(records, dict) else None
  if isinstance(records, dict):
    lists = [value for value in records.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    named = {name: value if isinstance(value, dict) else {"caption": value} for name, value in records.items()}
    by_name = [{"file": name} | value for name, value in named.items() if Path(name).suffix or records[name] is value]
    records = lists[0] if len(lists) == 1 else [records] if "file" in _fields(records) else by_name

  is_table = isinstance(records, list) and all(isinstance(record, dict) for record in records)
  if not (is_table and any("file" in _fields(record) for record in records)):
    raise NotATable(f'{path} lists no audio files. Write it as [{{"file": "song.flac", "caption": "..."}}].')
  for number, record in enumerate(_with_settings(records, settings) if isinstance(settings, dict) else records, 1):
    yield f"entry {number} of {path}", record


def _with_settings(samples: list[dict[str, Any]], settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
  """The official trainer's data set has a trigger word, and a percentage of clips whose genre takes the place of the caption."""
  ratio = settings.get("genre_ratio")
  order = [i for i, sample in enumerate(samples) if sample.get("labeled", True)]
  random.Random(GENRE_SEED).shuffle(order)
  by_genre = set(order[: int(len(order) * ratio / 100)] if isinstance(ratio, int | float) and 0 < ratio <= 100 else ())
  for i, sample in enumerate(samples):
    wanted = sample.get("prompt_override") or ("genre" if i in by_genre or not sample.get("caption") else "caption")
    genre = {"caption": sample["genre"]} if wanted == "genre" and sample.get("genre") else {}
    tag = sample.get("custom_tag") or settings.get("custom_tag")
    yield sample | genre | ({"custom_tag": tag, "tag_position": settings.get("tag_position")} if tag else {})


def _csv_records(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
  """The header is the first line with a column for the file, and whichever separator gives it the most known columns."""
  text = read_text(path, MAX_BYTES)
  known = {name for names in FIELD_NAMES.values() for name in names}
  for skipped, line in enumerate(text.split("\n", TITLE_LINES)[:TITLE_LINES]):
    headers = {separator: [_column_key(cell) for cell in line.split(separator)] for separator in SEPARATORS}
    separator = max(headers, key=lambda separator: len(known.intersection(headers[separator])))
    if set(FIELD_NAMES["file"]).intersection(headers[separator]) and len(known.intersection(headers[separator])) > 1:
      reader = csv.reader(io.StringIO(text.split("\n", skipped)[-1]), delimiter=separator, skipinitialspace=True, strict=True)
      break
  else:
    raise NotATable(f"{path} has no header that names a `file` column and one such as `caption`. Add one.")

  try:
    header = [_column_key(cell) for cell in next(reader)]
    if twice := [name for name in known if header.count(name) > 1]:
      raise BadInput(f"{path} has two columns named {twice[0]}. Keep one.")
    columns = max(i for i, name in enumerate(header, 1) if name)
    for row in reader:
      where = f"line {skipped + reader.line_num} of {path}"
      if any(cell.strip() for cell in row[columns:]):
        raise BadInput(f"There are more cells than columns in {where}. Put text that holds {separator!r} in double quotes.")
      if [_column_key(cell) for cell in row] != header:
        yield where, dict(zip(header, row, strict=False))
  except csv.Error as error:
    raise BadInput(f"Cannot read line {skipped + reader.line_num} of {path}: {error}. Check its quotes.") from error


def json_object(path: Path) -> dict[str, Any]:
  record = _parse_json(read_text(path, MAX_BYTES), path)
  if not isinstance(record, dict):
    raise BadInput(f'{path} is not one JSON object. Write it as {{"caption": "..."}}.')
  return record


def with_sidecars(listed: Tags, sidecars: list[tuple[str, Path]]) -> Tags:
  """What a table lists for a clip, and its sidecars over that. Lyrics in a table or JSON may have been edited, so they stay."""
  tags = dict(listed)
  fallback_lyrics: Tags = {}
  for ending, path in sidecars:
    if ending == ".json":
      tags |= tags_of(json_object(path), str(path))
    elif ending in LYRICS:
      tags |= tags_of({"lyrics": read_lyrics(path)}, str(path))
    elif ending in TIMED:
      fallback_lyrics |= tags_of({"lyrics": read_lyrics(path)}, str(path))
    elif ending in CAPTIONS:
      tags |= tags_of({"caption": read_text(path, MAX_BYTES)}, str(path))

  given = dict(tags)
  for path in (path for ending, path in sidecars if ending == ".txt"):
    text = read_text(path, lyric_files.MAX_BYTES)
    lyrics = lyric_files.parse_lyrics(text, path)
    if _holds_lyrics(path, text, lyrics, {ending for ending, _ in sidecars}, given):
      fallback_lyrics |= tags_of({"lyrics": lyrics}, str(path))
    else:
      tags |= tags_of({"caption": text}, str(path))
  return tags | fallback_lyrics if tags.get("lyrics", INSTRUMENTAL) == INSTRUMENTAL else tags


def _holds_lyrics(path: Path, text: str, lyrics: str, endings: set[str], given: Tags) -> bool:
  """Whether `song.txt` holds lyrics, and not a caption. `lyrics` is its `text` parsed as such.

  What the clip's other sidecars give tells what is left for it to hold, and else its text does.
  """
  if "caption" in given:
    return bool(lyrics.split() != given["caption"].split())
  lines = [line.strip() for line in lyrics.splitlines() if line.strip()]
  is_timed = lyrics != text.strip()
  is_tagged = any(TAG_LINE.fullmatch(line) or (len(lines) > 1 and SECTION.match(line)) for line in lines)
  if is_timed or is_tagged or lyrics == given.get("lyrics") or not endings.isdisjoint(CAPTIONS):
    return True
  if len(lines) < 2 or not endings.isdisjoint(LYRICS):
    return False

  sung = sum(len(line) <= MAX_SUNG_CHARACTERS and not MUSIC_TERM.search(line) for line in lines)
  is_lyrics = len(lines) >= MIN_SUNG_LINES and 2 * sung > len(lines)
  kind, other = ("lyrics", ".caption.txt") if is_lyrics else ("a caption", ".lyrics.txt")
  log.info("%s is read as %s. If that is wrong, end its name with %s.", path, kind, other)
  return is_lyrics
