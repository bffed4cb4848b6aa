"""Builds requests from the command line: a caption or files, and flags that override their fields."""

import functools
import os
from pathlib import Path
from typing import Any, get_args

import click
from msgspec.structs import replace

from ace_tiny.cli.options import INPUT_FILE, PROMPT_FLAGS, SEED, Command, Seconds, prompt_fields, with_options
from ace_tiny.errors import BadInput
from ace_tiny.pipeline.source_audio import names_region
from ace_tiny.prompt import StemPrompt
from ace_tiny.request import CODE_RATE, MAX_DURATION_S, STEM_TASKS, Request, TaskType
from ace_tiny.request_files import fields_of, read_requests


def request_options(command: Command) -> Command:
  """Give the command its `requests: list[Request]`, and `inputs: list[Path]`, the files that they came from."""

  @functools.wraps(command)
  def with_requests(
    *args: Any, words: tuple[str, ...], files: tuple[Path, ...], assignments: tuple[str, ...], **options: Any
  ) -> Any:
    lyrics_file = options["lyrics_file"]
    flags = prompt_fields(options)
    StemPrompt("", **flags)  # To a request a tempo of 0 means none. As a flag it is a mistake.
    flags |= {name: value for name in ("duration", "seed", "task_type") if (value := options.pop(name)) is not None}
    flags = {"vocal_language" if name == "language" else name: value for name, value in flags.items()}
    overrides = fields_of([*flags.items(), *map(_parse_assignment, assignments)])

    paths = [*files, *map(_request_file, words)] if files else []
    requests = [request for path in paths for request in read_requests(path)] or [_request_from_caption(words, overrides)]
    inputs = [*paths, lyrics_file] if lyrics_file else paths
    return command(*args, requests=[_overridden(request, overrides) for request in requests], inputs=inputs, **options)

  tasks = click.Choice([task for task in get_args(TaskType) if task], case_sensitive=False)
  return with_options(
    with_requests,
    click.argument("words", metavar="[CAPTION]", nargs=-1),
    click.option("--request", "files", type=INPUT_FILE, multiple=True, help="JSON files, of acestep.cpp or the official app."),
    *PROMPT_FLAGS,
    click.option("--duration", type=Seconds(MAX_DURATION_S), help="The track's length.  [default: 30, or the planner's choice]"),
    click.option("--seed", type=SEED, help="The same seed gives the same result.  [default: random]"),
    click.option("--task", "task_type", type=tasks, help="[default: text2music, or cover with a source]"),
    click.option("--set", "assignments", multiple=True, metavar="FIELD=VALUE", help="Any field of a request. May be repeated."),
  )


def _overridden(saved: Request, overrides: dict[str, Any]) -> Request:
  """The request with the flags applied. A flag also wins over those fields of the file that would leave it without effect."""
  request = replace(saved, **overrides)
  sets_region = not overrides.keys().isdisjoint({"repainting_start", "repainting_end"}) and names_region(request)
  if sets_region and "task_type" not in overrides and saved.task_type != "lego":
    request = replace(request, task_type="repaint")
  if overrides.get("duration") and "audio_codes" not in overrides:
    codes = saved.codes()[: max(1, int(request.duration * CODE_RATE))]
    request = replace(request, audio_codes=",".join(map(str, codes)))
  return request


def _parse_assignment(text: str) -> tuple[str, str]:
  name, equals, value = text.partition("=")
  if not equals:
    raise BadInput(f"--set {text:.40} has no value. Write it as FIELD=VALUE, such as --set solver=sde.")
  return name, value


def _request_file(word: str) -> Path:
  if not os.path.isfile(word):  # noqa: PTH113 (pathlib raises for a name as long as a caption)
    raise BadInput(f'"{word:.60}" is not a request file. With --request, a caption goes in the file or in --set caption=….')
  return Path(word)


def _request_from_caption(words: tuple[str, ...], overrides: dict[str, Any]) -> Request:
  if len(words) > 1:
    raise BadInput(f'There are {len(words)} captions, from "{words[0]:.30}" on. Put the whole caption in one pair of quotes.')
  if not (words or "caption" in overrides or overrides.get("task_type") in STEM_TASKS):
    raise BadInput('There is no caption. Describe the music, as in "warm synthwave", or give --request.')
  if words and words[0].lower().endswith(".json"):
    raise BadInput(f"{words[0]:.200} looks like a request file, not a caption. Put --request before it.")
  return Request("".join(words))
