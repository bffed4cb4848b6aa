"""The errors that reach the user as one line. Each message gives the offending value, the cause and the cure.

Code below the front ends does not know whether the user types flags, sends HTTP requests or calls Python. So a message names a
setting as a field, and each front end spells it:

  error = BadInput("This device has no FP16. Use ", Setting("precision", "fp32"), ".")
  str(error)             # This device has no FP16. Use precision='fp32'.
  error.worded(as_flag)  # This device has no FP16. Use --precision fp32.

A Setting, a Hint or a Failure may also be an argument of a log message.
"""

import logging
from collections.abc import Callable

import msgspec

KEYWORDS = ("model", "dit", "precision", "adapter", "adapter_scale", "source", "reference", "plan", "type")  # in Python
FLAGS = {"source": "--src-audio", "reference": "--ref-audio", "dit_override": "--dit"}  # Any other is its name after `--`.


class Setting(msgspec.Struct, frozen=True, tag=True):
  """A setting or an input that a message names, with the value that is at fault or is suggested."""

  name: str
  value: str | None = None

  def __str__(self) -> str:
    return word(self, as_keyword)


class Hint(msgspec.Struct, frozen=True, tag=True):
  """Advice that a front end leaves out if it lacks one of the settings in it."""

  parts: tuple[str | Setting, ...]

  def __str__(self) -> str:
    return word(self, as_keyword)


Part = str | Setting | Hint  # of a message. msgspec encodes it, so a child process can send an error with its fields.
Wording = Callable[[Setting], str | None]  # How a front end spells a setting, or None if it has no such setting.


class Failure(Exception):
  """The input was good, but the run could not be completed."""

  exit_code = 1

  def __init__(self, *parts: Part):
    super().__init__(*parts)
    self.parts = parts

  def __str__(self) -> str:
    return self.worded(as_keyword)

  def worded(self, wording: Wording) -> str:
    """The message in the terms of one front end."""
    return "".join(word(part, wording) for part in self.parts)


class BadInput(Failure):
  """An argument or a file cannot be used as it is."""

  exit_code = 2


class TooLong(BadInput):
  """Audio is longer than the limit."""


def hint(*parts: str | Setting) -> Hint:
  return Hint(parts)


def as_keyword(setting: Setting) -> str | None:
  """The Python API's wording."""
  if setting.name not in KEYWORDS:
    return None
  return f"`{setting.name}`" if setting.value is None else f"{setting.name}={setting.value!r}"


def as_flag(setting: Setting) -> str:
  """The command line's wording. It is here because a command's child processes use it too."""
  return with_value(FLAGS.get(setting.name, f"--{setting.name.replace('_', '-')}"), setting)


def with_value(label: str, setting: Setting) -> str:
  return label if setting.value is None else f"{label} {setting.value}"


def word(part: Part | Failure, wording: Wording) -> str:
  """A part of a message, or a whole error, in the terms of one front end."""
  match part:
    case Failure():
      return part.worded(wording)
    case Setting():
      return wording(part) or with_value(f"the {part.name}", part)
    case Hint(parts):
      applies = all(wording(each) for each in parts if isinstance(each, Setting))
      return "".join(word(each, wording) for each in parts) if applies else ""
  return str(part)


def log_message(record: logging.LogRecord, wording: Wording) -> str:
  """A log record's message, with the settings and errors among its arguments in the terms of one front end."""
  if not (record.args and isinstance(record.args, tuple)):
    return record.getMessage()
  return str(record.msg) % tuple(word(arg, wording) if isinstance(arg, Setting | Hint | Failure) else arg for arg in record.args)
