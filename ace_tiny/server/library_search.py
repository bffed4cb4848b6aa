"""Chooses and orders the takes that a listing shows: by words, by view, or as one take's family."""

import unicodedata
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from ace_tiny.server.library import Take

View = Literal["all", "favourites", "uploads", "trash"]

SEARCHED_FIELDS = ("caption", "lyrics", "track", "task_type", "keyscale", "bpm", "seed", "synth_model", "adapter")

_searched_text = weakref.WeakKeyDictionary[Take, str]()


def search(takes: Mapping[str, Take], view: View, query: str) -> list[Take]:
  """The takes of a view that hold every word of `query`, in any letter case and with any accents. The newest is first."""
  words = set(_folded(query).split())
  found = [take for take in takes.values() if _is_in(take, view) and all(word in _text_of(take) for word in words)]
  return sorted(found, key=lambda take: (take.record.deleted_at or take.record.made_at, take.id), reverse=True)


def children_of(takes: Mapping[str, Take]) -> dict[str | None, list[Take]]:
  """By the parent's id, the oldest first."""
  children = defaultdict(list)
  for take in sorted(takes.values(), key=lambda take: (take.record.made_at, take.id)):
    children[take.record.parent].append(take)
  return children


def family(takes: Mapping[str, Take], member: Take) -> dict[Take, int]:
  """The member's first ancestor and all that came of it, with their depths. Each take is followed by its own descendants."""
  root, ancestors = member, {member.id}
  while (parent := takes.get(root.record.parent or "")) and parent.id not in ancestors:  # An import may name any parent.
    root = parent
    ancestors.add(root.id)

  children = children_of(takes)
  depths: dict[Take, int] = {}
  pending = [(takes.get(root.id, root), 0)]
  while pending:
    take, depth = pending.pop()
    if take not in depths:
      depths[take] = depth
      pending += [(child, depth + 1) for child in reversed(children[take.id])]
  return depths


def _is_in(take: Take, view: View) -> bool:
  if take.record.deleted_at:
    return view == "trash"
  return {"all": True, "favourites": take.record.favourite, "uploads": take.request_text is None, "trash": False}[view]


def _text_of(take: Take) -> str:
  if take not in _searched_text:
    _searched_text[take] = _folded("\n".join([take.record.name, *(str(take.fields.get(name, "")) for name in SEARCHED_FIELDS)]))
  return _searched_text[take]


def _folded(text: str) -> str:
  return "".join(mark for mark in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(mark))
