"""`ace-tiny models`: the weights and caches on this machine."""

from typing import Any

import click

from ace_tiny import storage
from ace_tiny.checkpoint.model_choice import TRAINED
from ace_tiny.cli.options import json_option, print_json
from ace_tiny.errors import BadInput

BANK_NOTE = "The bank of composed music is cleared only by name: `models clear bank`, or `models clear prepared`."


@click.command()
@click.argument(
  "action", type=click.Choice(["list", "download", "remove", "clear"], case_sensitive=False), default="list", metavar="[ACTION]"
)
@click.argument("names", nargs=-1)
@click.option("--model", default=TRAINED, help="The hub id to download from, or `seeded`.")
@json_option
def models(action: str, names: tuple[str, ...], model: str, as_json: bool) -> None:
  """List, download or remove weights, and show or clear the caches.

  \b
  models                    list the weights and the caches
  models download [NAME]... fetch DiTs or planners ahead, such as sft or 4B  [default: turbo]
  models remove NAME...     delete weights that ace-tiny downloaded
  models clear [NAME]...    empty these caches  [default: all that hold no music]
  """
  if model != TRAINED and action != "download":
    raise BadInput(f"--model says where to download from, and means nothing to `models {action}`. Leave it out.")
  if names and action == "list":
    raise BadInput("`models list` lists everything. Leave out the names.")

  report: dict[str, Any]
  if action == "list":
    lines = _table(report := storage.list_models())
  elif action == "download":
    report = {"paths": (lines := storage.download_models(*names, model=model))}
  else:
    freed = storage.remove_models(*names) if action == "remove" else storage.clear_caches(*names)
    report = {"freed_bytes": freed}
    lines = [f"Freed {_size(size)} from {name}." for name, size in freed.items() if size or names] or ["Nothing was cached."]
    lines += [] if names else [BANK_NOTE]

  if as_json:
    print_json({"passed": True, **report})
  else:
    click.echo("\n".join(lines))


def _table(listed: dict[str, Any]) -> list[str]:
  width = max(len(each["name"]) for each in listed["weights"])
  lines = ["Weights"]
  for each in listed["weights"]:
    where = f"in {each['path']}" if each["state"] == "official app" else ""
    lines.append(
      f"  {each['name']:{width}}  {_size(each['bytes']) if each['bytes'] else '':>8}  {each['state']} {where}".rstrip()
    )
  lines += ["", "Caches"]
  for each in listed["caches"]:
    limit = f", up to {_size(each['max_bytes'])}" if each["max_bytes"] else ""
    lines.append(f"  {each['name']:{width}}  {_size(each['bytes']):>8}  {each['holds']}{limit}")
  return [*lines, "", f"In {listed['folder']}.", BANK_NOTE]


def _size(size_bytes: int) -> str:
  return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"
