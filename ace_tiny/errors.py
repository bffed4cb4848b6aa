"""The errors that reach the user as one line. Each message gives the offending value, the cause and the cure."""


class Failure(Exception):
  """The input was good, but the run could not be completed."""

  exit_code = 1


class BadInput(Failure):
  """An argument or a file cannot be used as it is."""

  exit_code = 2


class TooLong(BadInput):
  """A sound is past the limit of length."""
