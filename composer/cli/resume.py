"""Merges `play`'s options with those stored in an archive that it resumes.

The same command line serves the first start and every later one.
"""

import hashlib
import logging
import os
from dataclasses import replace
from pathlib import Path

import click
import msgspec
from click.core import ParameterSource

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer import events
from composer.archive.reader import Take
from composer.archive.resume import Resumed, last_take, last_target, resume_point
from composer.archive.schema import MusicOptions
from composer.backends.base import BACKENDS
from composer.backends.identity_file import Identity
from composer.cli.run_options import chosen_score
from composer.music.roles import AUTO
from composer.music.score import MusicTarget, Score
from composer.status import printable

DIGEST_FIELDS = ("prompt", "role", "state", "arrangement")  # of a state. Archives store the digest, so they may not change.

log = logging.getLogger(__name__)


def asked_music(
  prompt: Prompt | None, score: str | None, state: str | None, role: str | None, src_audio: Path | None
) -> MusicOptions:
  """The options as an archive stores them, with paths that hold in any working folder."""
  if score and os.path.isfile(score):  # noqa: PTH113 (pathlib raises for an overlong name)
    score = _absolute(Path(score))
  return MusicOptions(prompt=prompt, score=score, state=state, role=role, src_audio=_absolute(src_audio) if src_audio else None)


def with_digest(music: MusicOptions, score: Score) -> MusicOptions:
  """Add the score's digest, so that a later start can tell whether it has been edited."""
  states = [{name: getattr(target, name) for name in DIGEST_FIELDS} for target, _ in score.states.values()]
  content = msgspec.json.encode(states or score.opening.prompt)
  return msgspec.structs.replace(music, score_sha256=hashlib.sha256(content).hexdigest() if music.score else None)


def take_to_resume(folder: Path | None, music: MusicOptions, resume: bool) -> Take | None:
  """The archive's last take with music, if there is one. `resume` is the flag, which insists on an archive."""
  if resume and folder is None:
    raise BadInput("--resume goes on from an archive. Name it, as in: ace-tiny play --resume --archive DIR")
  take = last_take(folder) if folder else None
  if resume and not (take or music.prompt or music.score):
    raise BadInput(f"{folder} holds no music to go on from. Name a folder that `play --archive` made, or give a caption.")
  if take and music.src_audio not in (None, take.opened.music and take.opened.music.src_audio):
    raise BadInput(f"The archive {folder} and --src-audio both say what to go on from. Leave out one, or name a new folder.")
  return take


def stored_model(take: Take, composer: str, choice: ModelChoice) -> tuple[str, ModelChoice]:
  """The archive's back end and model stand in for those that the command line leaves out."""
  context = click.get_current_context()
  stored = {
    name: value
    for name, value in msgspec.structs.asdict(take.opened).items()
    if context.get_parameter_source(name) is ParameterSource.DEFAULT
  }
  composer = stored.pop("composer", composer)
  if composer not in BACKENDS:
    raise BadInput(f"The archive was made by the back end {composer[:80]!r}, which this release lacks. Upgrade ace-tiny.")
  return composer, msgspec.structs.replace(choice, **stored)


def resumption(take: Take, music: MusicOptions, identity: Identity | None) -> tuple[MusicOptions, Score, Resumed]:
  """The options to store, the score to play, and the state to go on from.

  What the command line repeats or leaves out is as the listener last steered it. Anything new is obeyed.
  """
  resumed, prompt = resume_point(take)
  before = take.opened.music or MusicOptions()
  if not (music.prompt or music.score):
    music = _filled_in(music, before)
  score = chosen_score(music.prompt or (None if music.score else prompt), identity, music.score, music.state, music.role)
  music = with_digest(music, score)

  if _is_the_same(take, music, score):
    target = _within(score, last_target(take, prompt))
    if music.score and music.score_sha256 != before.score_sha256:
      target = score.states[target.state][0] if target.state else score.opening
      target = replace(target, role=score.opening.role) if music.role else target
    if music.state not in (None, before.state):
      target = score.opening
    elif music.role not in (None, before.role):
      target = replace(target, role=score.opening.role)
    score = replace(score, opening=target)
  if score.opening.prompt.lyrics != prompt.lyrics:
    resumed = replace(resumed, lyrics_from_s=-len(resumed.rows) * resumed.geometry.frame_s)

  playing = printable(score.opening.state or score.opening.prompt.caption)
  levels = "" if resumed.levels.gain_db is None else ", with its gain and filter"
  log.info("Going on from take %d of the archive%s: %s", take.paths.take, levels, playing)
  return msgspec.structs.replace(music, src_audio=before.src_audio), score, resumed


def as_asked(take: Take, music: MusicOptions, score: Score) -> Score:
  """Take out of a resumed opening the tempo and key that the model chose. The bank knows music by what was asked for."""
  prompt = score.opening.prompt
  is_stated = prompt in (music.prompt, *(target.prompt for target, _ in score.states.values()))
  if is_stated or not any(began.target for began in take.of(events.Began)):
    return score
  asked = last_target(take, msgspec.structs.replace(prompt, bpm=None, keyscale=None)).prompt
  filled = msgspec.structs.replace(asked, bpm=asked.bpm or prompt.bpm, keyscale=asked.keyscale or prompt.keyscale)
  return replace(score, opening=replace(score.opening, prompt=asked)) if filled == prompt else score


def _filled_in(music: MusicOptions, before: MusicOptions) -> MusicOptions:
  """The stored options, with any new state or role."""
  if before.score and os.path.isabs(before.score) and not os.path.isfile(before.score):  # noqa: PTH113, PTH117
    log.warning("The score %s is gone, so the music goes on without its states. Name it with --score.", printable(before.score))
    return music
  return msgspec.structs.replace(before, state=music.state or before.state, role=music.role or before.role)


def _is_the_same(take: Take, music: MusicOptions, score: Score) -> bool:
  """Whether the take played this music. One that does not say what was asked for is known by its opening."""
  if not (music.prompt or music.score):
    return True
  if before := take.opened.music:
    return (music.prompt, music.score) == (before.prompt, before.score)
  first = take.of(events.Spliced)[0]
  return (first.caption, first.state) == (score.opening.prompt.caption, score.opening.state) and bool(first.state)


def _within(score: Score, target: MusicTarget) -> MusicTarget:
  """Without a role or a state that the score no longer has."""
  role = target.role if target.role in score.roles else AUTO
  return replace(target, role=role, state=target.state if target.state in score.states else None)


def _absolute(path: Path) -> str:
  """As JSON can hold it, even if the name is not UTF-8."""
  return os.fsencode(path.absolute()).decode(errors="replace")
