"""Options and parameter types that several commands share, so that each is spelt and checked in one place."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, get_args

import click

from ace_tiny.audio.formats import MP3_DEFAULT_KBPS, FormatName
from ace_tiny.checkpoint.model_choice import TRAINED, ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.kernels.precision import KernelChoice, Precision
from ace_tiny.lyric_files import read_lyrics, without_timing
from ace_tiny.prompt import INSTRUMENTAL, Prompt, require_key, require_time_signature
from ace_tiny.system.files import require_folder, require_writable

Command = Callable[..., Any]

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
SEED = click.IntRange(0, 2**63 - 1)
MODEL_HELP = "A hub id, a folder, `miniature` or `seeded` (both untrained)."
DIT_HELP = "The variant within the model, such as xl-turbo. small-music and medium are Stable Audio 3."

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
planner_option = click.option(
  "--planner", default="", help="0.6B, 1.7B, 4B or a file's name.  [default: the request's, or 1.7B, or the one that is there]"
)
ADAPTER_FLAGS = (
  click.option(
    "--adapter", type=click.Path(exists=True, resolve_path=True), help="A LoRA or LoKr: a PEFT folder or a safetensors file."
  ),
  click.option("--adapter-scale", type=float, default=1.0, help="The adapter's strength."),
)
PROMPT_FLAGS = (
  click.option("--lyrics", help=f"The words to sing.  [default: {INSTRUMENTAL}]"),
  click.option("--lyrics-file", type=INPUT_FILE, help="The same, from a text, LRC or subtitle file."),
  click.option("--language", help="The language of the lyrics, such as en.  [default: unknown]"),
  click.option("--bpm", type=int, help="Tempo, from 30 to 300."),
  click.option("--key", "keyscale", help='Such as "A minor".'),
  click.option("--time-signature", "timesignature", help="Beats in a bar, such as 4."),
)


class Finite(click.FloatRange):
  """A finite number in a range. FloatRange alone lets NaN through, and infinity where it has no bound."""

  def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
    if not math.isfinite(number := super().convert(value, param, ctx)):
      self.fail(f"{value} is not a finite number.", param, ctx)
    return number


class Seconds(Finite):
  """A duration above zero."""

  name = "seconds"

  def __init__(self, max_s: float | None = None):
    super().__init__(0, max_s, min_open=True)


class _OutputFolder(click.Path):
  """A folder that can be written in, or made."""

  def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
    require_folder(Path(value))
    return super().convert(value, param, ctx)


OUTPUT_FOLDER = _OutputFolder(file_okay=False, path_type=Path)


def require_outputs(*outputs: Path | None, inputs: Iterable[Path] = ()) -> None:
  """Refuse an output that cannot be written, or is the same file as another output, a file argument or one of `inputs`."""
  from ace_tiny.checkpoint.adapters import weights_file  # Late, so that `steer` does not wait for it.

  context = click.get_current_context()
  read = list(inputs)
  for param in context.command.params:
    if isinstance(param.type, click.Path) and param.type.exists and (given := context.params.get(param.name or "")):
      paths = map(Path, given if param.multiple else [given])
      read += map(weights_file, paths) if param.name == "adapter" else paths

  taken = set(map(_file_identity, read))
  for path in filter(None, outputs):
    require_writable(path)
    if (file := _file_identity(path)) in taken:
      raise BadInput(f"The output {path} is the same file as an input or another output. Name another file.")
    taken.add(file)


def _file_identity(path: Path) -> object:
  """A value that is the same through any link, and in any letter case where the disk ignores that."""
  return (path.stat().st_dev, path.stat().st_ino) if path.exists() else os.path.realpath(path)


def print_json(report: dict[str, Any]) -> None:
  click.echo(json.dumps(report, allow_nan=False))


def with_options(command: Command, *options: Callable[[Command], Command]) -> Command:
  """Apply click decorators, which --help then lists in the order given."""
  for option in reversed(options):
    command = option(command)
  return command


def model_options(default: str = TRAINED, *, adapters: bool = True) -> Callable[[Command], Command]:
  """Give the command a `choice: ModelChoice`. An adapter changes only the DiT, so some commands have no use for one."""

  def decorate(command: Command) -> Command:
    @functools.wraps(command)
    def with_choice(*args: Any, **options: Any) -> Any:
      choice = ModelChoice(**{name: options.pop(name) for name in ModelChoice.__struct_fields__ if name in options})
      if choice.adapter:
        from ace_tiny.checkpoint.adapters import require_adapter  # Late, so that `steer` does not wait for it.

        require_adapter(Path(choice.adapter), choice.adapter_scale)
      return command(*args, choice=choice, **options)

    return with_options(
      with_choice,
      click.option("--model", default=default, help=MODEL_HELP),
      click.option("--dit", default="turbo", help=DIT_HELP),
      *(ADAPTER_FLAGS if adapters else ()),
      click.option("--precision", type=click.Choice(get_args(Precision), case_sensitive=False), default="auto"),
      click.option(
        "--kernels",
        type=click.Choice(get_args(KernelChoice), case_sensitive=False),
        default="auto",
        help="auto uses the tuned kernels once they prove right and faster on this device.",
      ),
      click.option("--graphs/--no-graphs", default=True, help="Launch a whole step at once. Turn off if the GPU hangs."),
    )

  return decorate


def prompt_fields(options: dict[str, Any]) -> dict[str, Any]:
  """Take the fields of a Prompt out of a command's options, and return those that were given."""
  fields = {name: value for name in Prompt.__struct_fields__ if (value := options.pop(name, None)) is not None}
  if (lyrics_file := options.pop("lyrics_file")) is not None:
    if "lyrics" in fields:
      raise BadInput("--lyrics and --lyrics-file both give the lyrics. Keep one.")
    # An editor does not show the spaces at a line's end, and each would be a token.
    fields["lyrics"] = "\n".join(map(str.rstrip, read_lyrics(lyrics_file).split("\n")))
    if not fields["lyrics"]:
      raise BadInput(f"{lyrics_file} is empty of words. Write the lyrics in it, or leave out --lyrics-file for an instrumental.")
  elif "lyrics" in fields:
    fields["lyrics"] = without_timing(fields["lyrics"])
  require_key(fields.get("keyscale"))
  require_time_signature(fields.get("timesignature"))
  return fields


def prompt_options(command: Command) -> Command:
  """Give the command a `prompt: Prompt | None`, from the optional CAPTION argument and the options that refine it."""

  @functools.wraps(command)
  def with_prompt(*args: Any, **options: Any) -> Any:
    if (fields := prompt_fields(options)) and "caption" not in fields:
      raise BadInput(f"The {next(iter(fields))} option refines a caption, and none was given. Add a caption, or leave it out.")
    return command(*args, prompt=Prompt(**fields) if fields else None, **options)

  return with_options(with_prompt, click.argument("caption", required=False), *PROMPT_FLAGS)


def format_options(command: Command) -> Command:
  """Give the command a `format_name` and a `bitrate_kbps`."""
  names = click.Choice(get_args(FormatName), case_sensitive=False)
  bitrate_help = f"In kbit/s, for MP3, Ogg and Opus.  [default: {MP3_DEFAULT_KBPS} for MP3]"
  return with_options(
    command,
    click.option("--format", "format_name", type=names, help="Needed only for a WAV that is not 24-bit."),
    click.option("--bitrate", "--mp3-bitrate", "bitrate_kbps", type=int, metavar="N", help=bitrate_help),
  )
