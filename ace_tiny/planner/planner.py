"""From a request to fuller ones, and from audio codes back to a request."""

import contextlib
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from ace_tiny.checkpoint.checkpoint import NetworkWeights
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.config import TextConfig
from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.errors import BadInput
from ace_tiny.planner import batch, constrained_decoding
from ace_tiny.planner.batch import Completion
from ace_tiny.planner.constrained_decoding import Description, Result
from ace_tiny.planner.prompts import Prompts, Tokens, is_instrumental, known_fields
from ace_tiny.planner.sampling import TokenSampler
from ace_tiny.progress import Progress, watched
from ace_tiny.prompt import INSTRUMENTAL, MAX_CHARACTERS, Prompt
from ace_tiny.request import CODE_RATE, MAX_DURATION_S, MAX_SEED, Request

if TYPE_CHECKING:
  from ace_tiny.planner.qwen3 import PlannerNetwork

UNPLANNED_TASKS = ("cover", "cover-nofsq", "repaint", "extract")  # The source says what the music is.
PROMPT_TOKENS = 4096
LYRIC_TOKENS, HEARD_LYRIC_TOKENS = 2048, 4096
AT_ONCE = 4  # A larger batch goes in turns, which bounds the cache.
UNDERSTAND_SAMPLING = {"lm_temperature": 0.3, "lm_top_p": 1.0}
DESCRIBING, CODING = 0, 1  # Each has a stream of random numbers of its own.


class Planner:
  """For one thread. The device is opened and the weights are loaded when they are first needed."""

  def __init__(self, part: NetworkWeights[TextConfig], choice: ModelChoice):
    self._part, self._choice, self.tokens = part, choice, Tokens(part)
    self.prompts = Prompts(self.tokens)
    self._network: PlannerNetwork | None = None

  def network(self, progress: Progress) -> "PlannerNetwork":
    if self._network is None:
      from ace_tiny.kernels.devices import open_kernels
      from ace_tiny.planner.qwen3 import PlannerNetwork  # Only now, so that bad input does not wait for tinygrad.

      ops = open_kernels(self._choice.precision, self._choice.kernels, self._choice.graphs)
      self._network = PlannerNetwork(self._part, ops, lambda done, total: progress("loading the planner", done, total))
    return self._network

  def close(self) -> None:
    """Give its memory back. It loads again if it is used again."""
    if self._network:
      self._network.close()
    self._network = None

  def check(self, request: Request) -> None:
    """Refuse what `plan` would, without loading anything."""
    if _is_planned(request):
      request.prompt()
      if (count := max(len(self.prompts.generate(request)), len(self.prompts.generate_null(request)))) > PROMPT_TOKENS:
        raise BadInput(f"The caption and lyrics come to {count:,} tokens, and the planner reads {PROMPT_TOKENS:,}. Shorten them.")

  def plan(self, request: Request, progress: Progress | None = None, *, codes: bool = True) -> list[Request]:
    """`lm_batch_size` requests with consecutive seeds. Each is what it would be if it were planned alone."""
    self.check(request)
    if not _is_planned(request):
      return _one_by_one(request)
    plans, report = _one_by_one(replace(request, lm_model=self._part.store.path.name)), watched(progress, None)
    measured = request.bpm and request.duration and request.keyscale and request.timesignature
    if request.lm_mode != "generate" or not (measured and request.lyrics.strip()):
      jobs = [self._describing(plan) for plan in plans]
      plans = list(map(_filled, plans, self._write(jobs, self.tokens.prose, request.lm_cfg_scale, "planning", 0, report)))
    if request.lm_mode != "generate" or not codes:
      return [replace(plan, lm_mode="generate") for plan in plans]
    jobs_for_codes = [self._coding(plan) for plan in plans]
    total = max(job.most_tokens for job in jobs_for_codes)
    written = self._write(jobs_for_codes, self.tokens.codes, request.lm_cfg_scale, "writing audio codes", total, report)
    return [replace(plan, audio_codes=",".join(map(str, each))) for plan, each in zip(plans, written, strict=True)]

  def describe(self, prompt: Prompt, seed: int | None, progress: Progress | None = None, *, enrich: bool = True) -> Prompt:
    """The prompt with the tempo, key and metre that it lacks. With `enrich`, its caption is rewritten too."""
    request = Request(
      prompt.caption,
      prompt.lyrics,
      bpm=prompt.bpm or 0,
      keyscale=prompt.keyscale or "",
      timesignature=prompt.timesignature or "",
      vocal_language=prompt.language,
      use_cot_caption=enrich,
      seed=-1 if seed is None else seed,
    )
    return self.plan(request, progress, codes=False)[0].prompt()

  def understand(self, codes: Sequence[int], request: Request | None = None, progress: Progress | None = None) -> Request:
    """A request that describes these codes, and holds them. Of `request` only the seeds and the sampling count."""
    if not 0 < len(codes) <= MAX_DURATION_S * CODE_RATE:
      raise BadInput(f"There are {len(codes) / CODE_RATE:g} s of music to understand. Give 0.2 to {MAX_DURATION_S} s.")
    request, usual = _seeded(request or Request()), Request()
    sampling = {name: value for name, value in UNDERSTAND_SAMPLING.items() if getattr(request, name) == getattr(usual, name)}
    heard = Request(
      duration=len(codes) / CODE_RATE, audio_codes=",".join(map(str, codes)), seed=request.seed, lm_seed=request.lm_seed
    )
    sampler = _sampler(replace(request, **sampling), DESCRIBING)
    description = Description(self.tokens, sampler, known_fields(heard), caption=True, lyric_tokens=HEARD_LYRIC_TOKENS)
    job = Completion([self.prompts.understand(codes)], description.reply(), description.most_tokens)
    return _filled(heard, *self._write([job], self.tokens.prose, 1, "listening", 0, watched(progress, None)))

  def _describing(self, request: Request) -> Completion[dict[str, str]]:
    """Phase 1. Guidance would distort free text, so it is used only when there is none to write."""
    has_lyrics, mode = bool(request.lyrics.strip()), request.lm_mode
    caption = request.use_cot_caption or mode == "inspire"
    lyrics = not has_lyrics or (mode == "format" and not is_instrumental(request))
    if mode == "format":
      prompts = [self.prompts.format(request)]
    elif mode == "inspire" or not has_lyrics:
      prompts = [self.prompts.inspire(request)]
    elif caption or request.lm_cfg_scale <= 1:
      prompts = [self.prompts.generate(request)]
    else:
      prompts = [self.prompts.generate(request), self.prompts.generate_null(request)]
    given = {name: value for name, value in known_fields(request).items() if name != "caption"}
    if lyrics and request.vocal_language == "unknown":  # Words must be in some language.
      del given["language"]
    description = Description(self.tokens, _sampler(request, DESCRIBING), given, caption, lyrics * LYRIC_TOKENS)
    return Completion(prompts, description.reply(), description.most_tokens)

  def _coding(self, request: Request) -> Completion[list[int]]:
    """Phase 2."""
    count = max(1, int(request.duration * CODE_RATE))
    prompts = [self.prompts.codes(request), *([self.prompts.codes_null(request)] if request.lm_cfg_scale > 1 else [])]
    return Completion(prompts, constrained_decoding.audio_codes(self.tokens, _sampler(request, CODING), count), count)

  def _write(
    self, jobs: list[Completion[Result]], head: range, scale: float, stage: str, each: int, progress: Progress
  ) -> list[Result]:
    """`each` is the most tokens that a job will draw, or 0 if that is not known."""
    turns, results = range(0, len(jobs), AT_ONCE), []
    for turn, first in enumerate(turns):

      def told(drawn: int, before: int = turn * each) -> None:
        progress(stage, before + drawn, len(turns) * each)

      results += batch.write(self.network(progress), jobs[first : first + AT_ONCE], head, scale, told)
    return results


def plan_all(requests: Sequence[Request], choice: ModelChoice, name: str = "", progress: Progress | None = None) -> list[Request]:
  """Each by the planner `name`, or else by its own `lm_model`. All are checked first, and none is left in memory."""
  wanted = [("" if name else request.lm_model) if _is_planned(request) else None for request in requests]
  planners = {each: Planner(locate_planner(choice, name, each), choice) for each in dict.fromkeys(wanted) if each is not None}
  for each, request in zip(wanted, requests, strict=True):
    if each is not None:
      planners[each].check(request)
  plans = {i: _one_by_one(request) for i, request in enumerate(requests) if wanted[i] is None}
  for each, planner in planners.items():
    with contextlib.closing(planner):
      plans |= {i: planner.plan(request, progress) for i, request in enumerate(requests) if wanted[i] == each}
  return [plan for i in sorted(plans) for plan in plans[i]]


def _one_by_one(request: Request) -> list[Request]:
  request = _seeded(request)
  return [
    replace(request, lm_batch_size=1, seed=(request.seed + i) & MAX_SEED, lm_seed=(request.lm_seed + i) & MAX_SEED)
    for i in range(request.lm_batch_size)
  ]


def _is_planned(request: Request) -> bool:
  return request.lm_mode != "generate" or not (request.codes() or request.task_type in UNPLANNED_TASKS)


def _seeded(request: Request) -> Request:
  """The planner's seed follows the track's, so that one number repeats both."""
  seed = secrets.randbits(32) if request.seed < 0 else request.seed
  return replace(request, seed=seed, lm_seed=seed if request.lm_seed < 0 else request.lm_seed)


def _sampler(request: Request, stream: int) -> TokenSampler:
  return TokenSampler(
    request.lm_temperature, request.lm_top_k, request.lm_top_p, np.random.default_rng([request.lm_seed, stream])
  )


def _filled(request: Request, written: dict[str, str]) -> Request:
  lyrics = written.get("lyrics", "")[:MAX_CHARACTERS] or (request.lyrics if request.lyrics.strip() else INSTRUMENTAL)
  return replace(
    request,
    caption=written.get("caption") or request.caption,
    lyrics=lyrics,
    bpm=int(written.get("bpm", request.bpm)),
    duration=int(written["duration"]) if "duration" in written else request.duration,
    keyscale=written.get("keyscale", request.keyscale),
    vocal_language=written.get("language", request.vocal_language),
    timesignature=written.get("timesignature", request.timesignature),
  )
