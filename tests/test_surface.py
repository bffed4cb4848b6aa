"""All that users may rely on is listed in surface.txt. A line may be added to it, but none removed or narrowed.

After adding something on purpose: python -m tests.test_surface > tests/surface.txt
"""

import importlib
import inspect
import re
from pathlib import Path
from typing import get_args
from unittest.mock import AsyncMock, Mock

import click
import msgspec
import msgspec.inspect as kinds
from pythonosc.osc_message_builder import OscMessageBuilder

from ace_tiny.cli.main import COMMANDS, commands
from ace_tiny.server.library_routes import LibraryRoutes
from ace_tiny.server.live_piece import PieceRoutes
from ace_tiny.server.routes import ServerRoutes
from ace_tiny.web.address import ListenAddress
from composer.live import osc
from composer.live.page_state import Beat
from composer.live.server import LiveRoutes
from composer.protocol import control, wire, worker
from tests.material import ROOT

PACKAGES = ("ace_tiny", "composer", "evidence")
NOT_FOR_USERS = {
  "Failure.__init__",
  "Failure.worded",
  "Request.codes",
  "Request.prompt",
  "Request.timesteps",
  "Request.tracks",
  "Track.__init__",
}
PAGE_FILES = ("/shell/", "/tab/", "/training-tab/")


def spelt(kind):
  """The same on every version of Python, which the annotation's own text is not."""
  match kind:
    case kinds.UnionType():
      return " | ".join(sorted(map(spelt, kind.types)))
    case kinds.LiteralType():
      return " | ".join(sorted(map(repr, kind.values)))
    case kinds.VarTupleType() | kinds.ListType():
      return f"[{spelt(kind.item_type)}, ...]"
    case kinds.TupleType():
      return f"[{', '.join(map(spelt, kind.item_types))}]"
    case kinds.CustomType():
      return "array"
  return type(kind).__name__.removesuffix("Type").lower()


def fields(struct):
  for field in kinds.type_info(struct).fields:
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    if isinstance(field.type, kinds.StructType):
      yield from (f"{field.encode_name}.{inner}" for inner in fields(field.type.cls))
    else:
      yield f"{field.encode_name}: {spelt(field.type)}{'' if field.required else f' = {default!r}'}"


def signature(function):
  given = inspect.signature(function).parameters.values()
  return inspect.Signature([each.replace(annotation=each.empty) for each in given if each.name != "self"])


def python():
  for package in map(importlib.import_module, PACKAGES):
    for name in package.__all__:
      value, path = getattr(package, name), f"python {package.__name__}.{name}"
      yield f"{path}{signature(value) if inspect.isfunction(value) else ''}"
      if not inspect.isclass(value):
        continue
      if issubclass(value, Exception):
        yield f"{path} is a kind of {value.__base__.__name__}"
      if issubclass(value, msgspec.Struct):
        yield from (f"{path}.{field}" for field in fields(value))
      else:
        yield from (f"{path}.{attribute}" for attribute in inspect.get_annotations(value))
      for member, method in vars(value).items():
        public = (member == "__init__" or not member.startswith("_")) and f"{name}.{member}" not in NOT_FOR_USERS
        if public and (inspect.isfunction(method) or isinstance(method, property)):
          yield f"{path}.{member}{signature(method) if callable(method) else ''}"


def flags():
  for name in COMMANDS:
    for each in commands.get_command(None, name).params:
      if isinstance(each, click.Argument):
        words = [each.name.upper(), "..." * (each.nargs < 0)]
      else:
        value = "|".join(each.type.choices) if isinstance(each.type, click.Choice) else "VALUE"
        default = f"= {each.default}" if isinstance(each.default, str | int | float) and each.default != "" else ""
        words = [*each.opts, *each.secondary_opts, *([] if each.is_flag else [value, "..." * each.multiple, default])]
      yield " ".join(filter(None, ["command", name, *words, "(required)" * each.required]))


def variables():
  sources = (path.read_text(encoding="utf-8") for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
  return [f"variable {name}" for name in sorted({name for text in sources for name in re.findall(r'"(ACE_TINY_\w+)"', text)})]


def routes():
  """Those under /training are private to the page."""
  jobs = ServerRoutes(
    Mock(), Mock(), Mock(), Mock(), AsyncMock(), LibraryRoutes(Mock(), Mock()), PieceRoutes(*[Mock()] * 4), Mock()
  )
  for name, server in (("serve", jobs), ("play", LiveRoutes(Mock(), Mock(), Mock()))):
    for route in server.app(ListenAddress(0)).router.routes():
      if route.method != "HEAD" and not route.resource.canonical.startswith(PAGE_FILES):
        yield f"http {name} {route.method} {route.resource.canonical}"
  yield from (f"http play /events beat.{field}" for field in fields(Beat))


def addresses():
  yield from (f"osc /{word} sets {field}" for word, field in osc.FIELDS.items())
  yield from (f"osc /{word}/NAME" for word in osc.BUTTONS)
  yield f"osc /stop sends {osc.command(OscMessageBuilder('/stop').build()).__struct_config__.tag}"


def messages():
  """The renderer's link is private to one run."""
  yield f"wire {wire.VERSION.decode()}"
  links = {
    "to daemon": control.Command,
    "from daemon": control.Reply,
    "to worker": worker.ToWorker,
    "from worker": worker.FromWorker,
  }
  for link, union in links.items():
    for message in get_args(union):
      yield (path := f"wire {link} {message.__struct_config__.tag}")
      yield from (f"{path}.{field}" for field in fields(message))


def surface():
  return [line for part in (python, flags, variables, routes, addresses, messages) for line in part()]


def test_nothing_is_removed_or_added_unawares():
  listed, offered = set(Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()), set(surface())
  assert not listed - offered, f"These must keep working: {sorted(listed - offered)}"
  assert not offered - listed, f"These are new. List them, or make them private: {sorted(offered - listed)}"


if __name__ == "__main__":
  print(*surface(), sep="\n")
