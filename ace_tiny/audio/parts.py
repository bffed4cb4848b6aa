"""Where the files begin and end that were joined into one, and whether a WAV's header tells its length.

Read as one stream, a joined MP3 has a gap at each join, and a chained Ogg ends where its rate, channels or codec change.
"""

import mmap
import re
from collections.abc import Iterator

Span = tuple[int, int]  # of bytes

OGG_FIRST_PAGE = re.compile(rb"OggS\0\x02\0{8}")  # version 0, the flag for a stream's beginning, and position 0
OGG_LATER_PAGE = re.compile(rb"OggS\0[\0\x01\x04\x05]")
MP3_START = re.compile(
  rb"ID3[\x02-\x04]\0[\0\x40\x80\xc0](?P<tag_size>[\0-\x7f]{4})|\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}\0{9,32}(?:Xing|Info)",
  re.DOTALL,
)
WAV_CHUNK = re.compile(rb"\0?(?:ID3|TAG|[\w ]{4})")
MAX_WAV_SLACK_BYTES = 1024  # Some writers leave the header out of the size.


def ogg_links(data: mmap.mmap) -> Iterator[Span]:
  """A link opens with one first page for each of its streams."""
  start = 0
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
    if size := found["tag_size"]:
      start = searched = found.end() + sum(byte << 7 * place for place, byte in enumerate(reversed(size)))
  if start < len(data):
    yield start, len(data)


def is_unfinished_wav(data: mmap.mmap) -> bool:
  """Sound goes on past the end that the header states, because the recorder never came back to correct it."""
  is_rf64 = data[:4] == b"RF64"
  end = 8 + int.from_bytes(data[20:28] if is_rf64 else data[4:8], "big" if data[:4] == b"RIFX" else "little")
  return (is_rf64 and end == 8) or (len(data) - end > MAX_WAV_SLACK_BYTES and not WAV_CHUNK.match(data, end))
