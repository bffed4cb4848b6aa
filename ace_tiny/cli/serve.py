"""`ace-tiny serve`: the HTTP job server and the Studio page."""

from pathlib import Path

import click
import platformdirs

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import model_options
from ace_tiny.web.address import PORT, ListenAddress, host_option, token_option

ADAPTERS = Path("adapters")


@click.command()
@click.option("--port", type=PORT, default=8080, help="0 takes any that is free.")
@host_option
@token_option
@click.option(
  "--adapters",
  type=click.Path(exists=True, file_okay=False, path_type=Path),
  help=f"The folder of the adapters that requests may name.  [default: {ADAPTERS}]",
)
@click.option(
  "--library",
  type=click.Path(file_okay=False, path_type=Path),
  envvar="ACE_TINY_LIBRARY",
  show_envvar=True,
  help="The folder that keeps the Studio's takes.  [default: ace-tiny/library in your data folder]",
)
@click.option(
  "--training",
  type=click.Path(file_okay=False, path_type=Path),
  envvar="ACE_TINY_TRAINING",
  show_envvar=True,
  help="The folder that keeps the Training tab's songs and runs.  [default: ace-tiny/training in your data folder]",
)
@click.option("--live-port", type=PORT, default=0, help="For the Live page of a take that goes on without end. 0 takes any.")
@click.option("--planner", default="", help="For requests that name none.  [default: 1.7B, or the one that is there]")
@click.option("--keep-loaded", is_flag=True, help="Keep the weights in memory while no job waits.")
@click.option("--open", "opens", is_flag=True, help="Open the Studio in a browser, once it is ready.")
@model_options()
def serve(
  port: int,
  host: str,
  token: str | None,
  adapters: Path | None,
  library: Path | None,
  training: Path | None,
  live_port: int,
  planner: str,
  keep_loaded: bool,
  opens: bool,
  choice: ModelChoice,
) -> None:
  """Serve the Studio and Training page, and jobs as acestep.cpp's ace-server does."""
  listen = ListenAddress(port, host, token)
  from ace_tiny.server import messages, routes  # Late, so that --help does not wait for aiohttp.

  settings = messages.ServerSettings(choice, str((adapters or ADAPTERS).absolute()), planner, keep_loaded)
  data = platformdirs.user_data_path("ace-tiny", appauthor=False)
  library, training = (folder.expanduser().absolute() for folder in (library or data / "library", training or data / "training"))
  routes.serve(settings, listen, library, training, live_port, opens=opens)
