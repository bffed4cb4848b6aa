"""Encodes a message for a socket: a version frame, a msgpack frame, and one raw frame for each array."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ace_tiny.errors import BadInput
from ace_tiny.units import Floats

VERSION = b"ace-tiny/1"


class Message(msgspec.Struct, frozen=True, kw_only=True, tag=str.lower, tag_field="type"):
  """The base of all messages. A receiver skips fields that it does not know, so a later release can add some."""


class Refused(Message, frozen=True):
  """The reply to a message that cannot be read or carried out."""

  message: str
  bad_input: bool = True


class Malformed(BadInput):
  """The frames are not a message of the expected types."""


def encode(message: Message) -> list[Any]:
  """Returns the frames of a message. In the msgpack, an array is its frame's index and its shape."""
  arrays: list[Floats] = []

  def encode_array(array: Floats | np.generic) -> object:
    if isinstance(array, np.generic):
      return array.item()
    arrays.append(np.ascontiguousarray(array, "<f4"))
    return [len(arrays) - 1, *array.shape]

  return [VERSION, msgspec.msgpack.encode(message, enc_hook=encode_array), *arrays]


def decode(frames: Sequence[bytes], expected: Any) -> Any:
  """Returns a message of one of the types in the union `expected`. Its arrays are read-only."""
  if len(frames) < 2 or frames[0] != VERSION:
    raise Malformed(f"The message does not begin with {VERSION.decode()}. Use the same release of ace-tiny at both ends.")

  def decode_array(kind: type, reference: Any) -> Floats:
    match reference:
      case [int(index), int(rows), int(columns)] if 0 <= index < len(frames) - 2 and min(rows, columns) >= 0:
        return np.frombuffer(frames[2 + index], "<f4").reshape(rows, columns)
    raise ValueError("Expected an array's frame, rows and columns")

  try:
    return msgspec.msgpack.decode(frames[1], type=expected, dec_hook=decode_array)
  except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, BadInput) as error:
    raise Malformed(f"The message is not valid: {str(error)[:300]}") from error
