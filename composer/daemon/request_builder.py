"""Turns the policy's plan for a section into the worker's request: its role, prompt, seed, prefix and draft."""

from dataclasses import dataclass, field

import msgspec

from composer.daemon.run_config import RunConfig
from composer.music.policy import WindowPlan
from composer.music.prompts import SectionPrompts
from composer.music.requests import PendingRequest, request_for
from composer.music.roles import AUTO, OUTRO, PLAIN, arranged_role
from composer.music.targets import TargetQueue, revision_noise, same_sound
from composer.music.timeline import Timeline
from composer.protocol.worker import Geometry, Ready


@dataclass
class RequestBuilder:
  """Makes the requests of one run, for the target that is wanted and from the timeline as it stands."""

  config: RunConfig
  targets: TargetQueue
  timeline: Timeline
  prompts: SectionPrompts = field(init=False)

  def __post_init__(self) -> None:
    self.prompts = self.config.section_prompts()

  def build(self, plan: WindowPlan, serial: int, ready: Ready, now_s: float, *, ending: bool) -> PendingRequest:
    geometry, wanted = ready.geometry, self.targets.wanted
    opening = not self.timeline.sections
    role = OUTRO if ending else self._role(plan, geometry)
    if opening:
      prefix, source = self.config.opening_prefix(plan.prefix_frames, geometry)
    else:
      prefix, source = self.timeline.before(plan.start_frame, plan.prefix_frames), None

    start_s = (plan.start_frame - plan.prefix_frames) * geometry.frame_s
    stop_s = start_s + plan.window_frames * geometry.frame_s
    seed = self.config.seed + serial - 1
    request = request_for(
      wanted, plan, ready, lambda asked: self.prompts.prompt(asked, role, start_s, stop_s), serial=serial, seed=seed
    )
    request = msgspec.structs.replace(request, prefix=prefix, source=source, opening=opening)
    if plan.revises and (revision := geometry.revision):
      noise = revision.noise_small + (revision.noise_large - revision.noise_small) * revision_noise(self.targets.last, wanted)
      draft = self.timeline.after(plan.start_frame, plan.window_frames - plan.prefix_frames)
      request = msgspec.structs.replace(request, draft=draft, noise=min(noise, 1.0), preview_frames=revision.preview_frames)

    cuts = plan.start_frame < self.timeline.end_frame
    return PendingRequest(
      plan,
      request,
      wanted,
      role,
      at_frame=0 if opening else plan.start_frame - geometry.lag_frames,
      sent_s=now_s,
      shift_samples=self.timeline.shift_samples(plan.start_frame),
      changed=prefix is not None and (not same_sound(self.targets.spliced, wanted) or (cuts and not self.targets.heard)),
    )

  def _role(self, plan: WindowPlan, geometry: Geometry) -> str:
    sections = self.timeline.sections
    if self.targets.wanted.role != AUTO:
      return self.targets.wanted.role
    if plan.final and (sections or not plan.prefix_frames):
      return OUTRO if sections else PLAIN  # A piece of one section is neither its intro nor its outro.
    middle_s = (plan.start_frame + plan.end_frame) / 2 * geometry.frame_s
    has_source = self.config.given_frames(geometry) > 0  # which takes the intro's place
    turns = sections + has_source - self.timeline.revisions
    return (
      self.targets.drive_role or self.prompts.sung_role(middle_s) or arranged_role(max(1, turns - 1) if plan.revises else turns)
    )
