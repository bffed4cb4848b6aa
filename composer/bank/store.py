"""A score's bank: finds the clips of each state or role by what they were composed from, and makes clips of new sections."""

import logging
import secrets
import statistics

import msgspec
import numpy as np

from ace_tiny.prompt import BPM_RANGE, Prompt
from ace_tiny.system.files import cache_folder
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.bank.clip import Clip, Sound, bar_samples, digest, harmony_of, shifted
from composer.bank.folder import LIMIT_SETTING, ClipFolder, limit_bytes
from composer.music.acceptance import SpliceOffer
from composer.music.prompts import LyricSchedule
from composer.music.roles import ARRANGEMENT, AUTO
from composer.music.score import MusicTarget, Score
from composer.protocol.worker import Geometry, Ready

FULL_S = 3600.0  # With this much, a state plays for an hour without coming round again.
SETTLE_S = 8.0  # how long music that goes on from another caption's still sounds of it
MIN_CLIP_S = 4.0

log = logging.getLogger(__name__)


def bankable(prompt: Prompt) -> bool:
  """Whether this music can be played in any order. Lyrics cannot."""
  return not LyricSchedule(prompt.lyrics).advances


def is_plain(target: MusicTarget) -> bool:
  """Whether a target has no blend and no steered adapter."""
  return not (target.blend and target.weight) and target.adapter is None and target.adapter_scale is None


def roles_of(target: MusicTarget) -> tuple[str, ...]:
  """The roles that a target's music may have."""
  return tuple(dict.fromkeys((target.arrangement or ARRANGEMENT) if target.role == AUTO else [target.role]))


class Bank:
  """The banked music of one score and model.

  A clip's key is the model, the timbre, the prompt, the role with its words, and any blend. Names play no part, so a state that
  is renamed keeps its music, and one that is changed loses only its own. A damaged file or a full disk raises nothing.
  """

  def __init__(self, score: Score, model: str, timbre: Floats | None = None, *, prepared: bool = False):
    """`model` is the fingerprint of the weights. What is added to a `prepared` bank is the last to be evicted."""
    self.score = score
    self.folder = ClipFolder(cache_folder("bank"), limit_bytes())
    self.added: set[str] = set()  # the ids of the clips that this process has added, and that are still there
    self.error: str | None = None  # why the last clip could not be stored
    self._prepared = prepared
    self._source = model, None if timbre is None else digest(timbre.tobytes())
    self._run = secrets.token_hex()  # In another run, an adapter's name may stand for other weights.

  def clips(self, target: MusicTarget) -> list[Clip]:
    """A target's clips: those of the role that it holds, of a drive's roles, or of the default arrangement."""
    return [clip for role in roles_of(target) for clip in self.folder.clips(self._key(target, role))]

  def seconds(self, target: MusicTarget) -> float:
    return sum(clip.seconds for clip in self.clips(target))

  def read(self, clip: Clip) -> Sound | None:
    """The sound of a clip that `clips` has listed. If it is damaged or gone the answer is None, and it is not listed again."""
    return self.folder.read(clip)

  def keep(self, target: MusicTarget) -> None:
    """Count all of a target's music as prepared."""
    for role in roles_of(target):
      self.folder.keep(self._key(target, role))

  @property
  def geometry(self) -> Geometry | None:
    """That of the back end which composed the bank, or None if it is empty."""
    return next((clip.geometry for clip in self._piece()), None)

  @property
  def provenance(self) -> dict[str, str]:
    """What composed the bank."""
    return next((clip.provenance for clip in self._piece()), {})

  def tempo_and_key(self) -> tuple[int | None, str | None]:
    """Those of the banked piece, for a run whose score names none."""
    clips = self._piece()
    tempos = [clip.bpm or round(clip.grid.bpm or 0) for clip in clips if clip.bpm or clip.grid.sure]
    keys = [clip.keyscale or clip.key.name for clip in clips if clip.keyscale or clip.key.sure]
    tempos = [bpm for bpm in tempos if BPM_RANGE[0] <= bpm <= BPM_RANGE[1]]
    return statistics.mode(tempos) if tempos else None, statistics.mode(keys) if keys else None

  def add(self, offer: SpliceOffer, ready: Ready, *, changed: bool) -> Clip | None:
    """Bank a section that has passed its checks. `changed` says that it goes on from the music of another caption.

    The answer is None for an ending, for a short section, and if it cannot be stored. One thread may add while another reads.
    """
    pending, checked, geometry = offer.pending, offer.checked, ready.geometry
    request = pending.request
    skipped = round(SETTLE_S / geometry.frame_s) if changed else 0
    frames = len(checked.section.pcm) // geometry.frame_samples - skipped
    if checked.final or frames * geometry.frame_s < MIN_CLIP_S or not bankable(pending.target.prompt):
      return None

    rows = checked.section.state[skipped : skipped + frames + geometry.lag_frames]
    given = rows[:0] if request.prefix is None else request.prefix[: request.span(geometry)[0]]
    lead = np.concatenate([given, checked.section.state[:skipped]])[-geometry.prefix_frames :]
    pcm = checked.section.pcm[skipped * geometry.frame_samples :]
    grid = shifted(checked.grid, -offer.splice.at_sample / SAMPLE_RATE - skipped * geometry.frame_s)
    bars = bar_samples(grid, len(pcm))
    clip = Clip(
      role=pending.role,
      geometry=geometry,
      provenance=ready.provenance,
      frames=frames,
      grid=grid,
      key=checked.key,
      gain_db=offer.splice.gain_db,
      bpm=request.prompt.bpm,
      keyscale=request.prompt.keyscale,
      bars=bars,
      harmony=harmony_of(pcm, bars),
      after=digest(lead[-geometry.lag_frames :].tobytes()),
      before=digest(rows[:frames][-geometry.lag_frames :].tobytes()),
    )
    return self._write(self._key(pending.target, pending.role), clip, Sound(pcm, rows, lead)) if bars else None

  def _write(self, key: str, clip: Clip, sound: Sound) -> Clip | None:
    try:
      clip = self.folder.write(key, clip, sound, prepared=self._prepared)
    except OSError as error:
      cure = f"Make room, raise {LIMIT_SETTING}, or set ACE_TINY_CACHE to another folder."
      said, self.error = self.error, f"Cannot add to the bank in {self.folder.path}: {error.strerror}. {cure}"
      if not (said or self._prepared) and self.folder.max_bytes:
        log.warning("%s", self.error)
      return None
    self.error = None
    self.added = {id_ for id_ in self.added if self.folder.holds(id_)} | {clip.id}
    return clip

  def _piece(self) -> list[Clip]:
    """The clips of the opening's caption, or else of the first state that has any."""
    for target in (self.score.opening, *(state for state, _ in self.score.states.values())):
      if clips := self.clips(MusicTarget(target.prompt, arrangement=tuple(self.score.roles))):
        return clips
    return []

  def _key(self, target: MusicTarget, role: str) -> str:
    """Users' banks are found by this, so it must stay the same from release to release."""
    prompt = target.prompt
    music = prompt.caption, prompt.bpm, prompt.keyscale, prompt.timesignature, prompt.language
    blend = [target.blend, target.weight] if target.blend and target.weight else []
    adapter = [] if target.adapter is None and target.adapter_scale is None else [self._run, target.adapter, target.adapter_scale]
    return digest(msgspec.json.encode([*self._source, *music, role, self.score.roles[role], *blend, *adapter]))
