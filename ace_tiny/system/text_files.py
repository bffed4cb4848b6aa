"""Reads text files that a user wrote, in whichever encoding their editor saved them."""

from pathlib import Path

from ace_tiny.errors import BadInput

# What editors save: Unicode, and the code pages that Windows calls ANSI. Each further candidate is one more way to misread.
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
ANSI = ("cp874", "cp932", "gb18030", "cp949", "big5hkscs", *(f"cp{page}" for page in range(1250, 1259)))


def encoding_of(data: bytes, candidates: tuple[str, ...]) -> str | None:
  """The likeliest of the candidate encodings, or None if the data is not text."""
  import chardet  # Late, since most commands read no text.

  return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=candidates, compat_names=False)["encoding"]


def decode_text(data: bytes) -> str:
  """The text without its byte order mark, and with its line ends as they are. Raises UnicodeError if it is not text."""
  if (encoding := encoding_of(data, UNICODE + ANSI)) is None:
    raise UnicodeError("it is not text")
  return data.decode(encoding)


def read_text(path: Path, max_bytes: int) -> str:
  """A file's text, with every line end as a line feed. A file that is unreadable, too large or not text is BadInput."""
  try:
    with path.open("rb") as file:
      data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
      raise BadInput(f"{path} is larger than the limit of {max_bytes:,} bytes. Check that it is the right file.")
    return decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
  except OSError as error:
    raise BadInput(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
  except UnicodeError as error:
    raise BadInput(f"{path} is not text. Check that it is the right file, and save it as UTF-8.") from error
