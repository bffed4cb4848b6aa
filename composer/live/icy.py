"""ICY metadata, by which SHOUTcast and Icecast tell a player the title of what plays. It is sent as UTF-8."""

from composer.status import printable

INTERVAL_BYTES = 16_000  # of audio between two blocks of metadata
BLOCK_BYTES = 16  # the unit of a block's length, which is one byte
MAX_CHARACTERS = 250
DEFAULT_STATION = "ace-tiny"


def headers(station: str, kbps: int) -> dict[str, str]:
  return {"icy-name": _one_line(station) or DEFAULT_STATION, "icy-br": str(kbps), "icy-pub": "0"}


class Interleaver:
  """Puts blocks of metadata into one listener's stream. A block is empty unless the title has changed."""

  def __init__(self) -> None:
    self._until_block = INTERVAL_BYTES
    self._sent: str | None = None

  def add(self, audio: bytes, title: str) -> bytes:
    parts = []
    while len(audio) >= self._until_block:
      parts += [audio[: self._until_block], b"\0" if title == self._sent else _block(title)]
      audio, self._until_block, self._sent = audio[self._until_block :], INTERVAL_BYTES, title
    self._until_block -= len(audio)
    return b"".join([*parts, audio])


def _block(title: str) -> bytes:
  """The format has no escapes, and a quote before a semicolon would end the title and begin another field."""
  text = "StreamTitle='{}';".format(_one_line(title).replace("';", "’;")).encode()
  blocks = len(text) // BLOCK_BYTES + 1  # with at least one zero, for players that read a C string
  return bytes([blocks]) + text.ljust(blocks * BLOCK_BYTES, b"\0")


def _one_line(text: str) -> str:
  return " ".join(printable(text[:MAX_CHARACTERS]).split())
