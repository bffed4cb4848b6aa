"""A role is a few words added to the caption, which say what part of the song a section is."""

from collections.abc import Mapping

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt

AUTO = "auto"  # not a role: the arrangement below picks one for each section
INTRO, OUTRO, PLAIN = "intro", "outro", "plain"
ROLES = {
  INTRO: "intro, sparse arrangement, setting the scene",
  "verse": "verse, steady groove, medium energy",
  "prechorus": "pre-chorus, building tension, rising energy",
  "chorus": "chorus, full arrangement, high energy",
  "bridge": "bridge, contrasting texture, lighter drums",
  OUTRO: "outro, winding down, final cadence",
  PLAIN: "",
}
TAGS = {  # for the lyrics field, which is where the model has learned to find them
  INTRO: "[Intro]",
  "verse": "[Verse]",
  "prechorus": "[Pre-Chorus]",
  "chorus": "[Chorus]",
  "bridge": "[Bridge]",
  OUTRO: "[Outro]",
}
ARRANGEMENT = ("verse", "prechorus", "chorus", "verse", "prechorus", "chorus", "bridge", "chorus")
CLOSING = (OUTRO,)  # the arrangement as a destination nears. The music goes on until the arrival.


def with_role(prompt: Prompt, words: str) -> Prompt:
  return msgspec.structs.replace(prompt, caption=f"{prompt.caption.rstrip(' ,.')}, {words}") if words else prompt


def arranged_role(sections_before: int) -> str:
  return ARRANGEMENT[(sections_before - 1) % len(ARRANGEMENT)] if sections_before else INTRO


def folded(name: str) -> str:
  """Names match as people type them: Pre-Chorus is prechorus."""
  return "".join(character for character in name.casefold() if character not in " -_")


def known_name(kind: str, name: str, names: Mapping[str, object] | list[str]) -> str:
  for known in names:
    if folded(known) == folded(name):
      return known
  cure = f"Use one of: {', '.join(names)}." if names else "Start `play` with a --score that names it."
  raise BadInput(f"There is no {kind} {name[:80]!r}. {cure}")
