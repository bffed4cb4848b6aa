"""Where the files begin and end that were joined into one, and whether a WAV's header tells its length.

Read as one stream, a joined MP3 has a gap at each join, and a chained Ogg ends where its rate, channels or codec change.
"""

import mmap
import re
from collections.abc import Iterator

Span = tuple[int, int]  # of bytes

OGG_FIRST_PAGE = re.compile(rb"OggS\0\x02\0{8}")  # version 0, the flag for a stream's beginning, and position 0
OGG_LATER_PAGE = re.compile(rb"OggS\0[\0\x01\x04\x05]")
ID3_TAG = re.compile(rb"ID3[\x02-\x04]\0[\0\x40\x80\xc0](?P<tag_size>[\0-\x7f]{4})")
MP3_START = re.compile(ID3_TAG.pattern + rb"|\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}\0{9,32}(?:Xing|Info)", re.DOTALL)
CONTAINERS = (b"RIFF", b"RIFX", b"RF64", b"FORM", b"OggS")
WAV_PADDING = re.compile(rb"\0*+(?:TAG.{125})?", re.DOTALL)
WAV_CHUNK = re.compile(rb"\0?(?:ID3|TAG|[\w ]{4})")
MAX_WAV_SLACK_BYTES = 1024  # Some writers leave the header out of the size.


def container_start(data: mmap.mmap) -> int:
  """Some taggers put an ID3v2 tag in front of a container that has no place for one."""
  start = _tag_end(tag) if (tag := ID3_TAG.match(data)) else 0
  return start if data[start : start + 4] in CONTAINERS else 0


def ogg_links(data: mmap.mmap) -> Iterator[Span]:
  """A link opens with one first page for each of its streams."""
  start = container_start(data)
  while (later := OGG_LATER_PAGE.search(data, start)) and (first := OGG_FIRST_PAGE.search(data, later.end())):
    yield start, first.start()
    start = first.start()
  if later:
    yield start, len(data)


def mp3_files(data: mmap.mmap) -> Iterator[Span]:
  """Each opens with an ID3v2 tag, which is left out, or with the frame that says how much of it is padding."""
  start = searched = 0
  while found := MP3_START.search(data, searched):
    if start < found.start():
      yield start, found.start()
    start, searched = found.span()
    if found["tag_size"]:
      start = searched = _tag_end(found)
  if start < len(data):
    yield start, len(data)


def is_unfinished_wav(data: mmap.mmap) -> bool:
  """Sound goes on past the end that the header states, because the recorder never came back to correct it."""
  start = container_start(data)
  head = data[start : start + 28]
  is_rf64 = head[:4] == b"RF64"
  size = int.from_bytes(head[20:28] if is_rf64 else head[4:8], "big" if head[:4] == b"RIFX" else "little")
  if is_rf64 and not size:
    return True
  end = start + 8 + size
  return len(data) - end > MAX_WAV_SLACK_BYTES and not (WAV_CHUNK.match(data, end) or WAV_PADDING.fullmatch(data, end))


def _tag_end(tag: re.Match[bytes]) -> int:
  return tag.end() + sum(byte << 7 * place for place, byte in enumerate(reversed(tag["tag_size"])))
