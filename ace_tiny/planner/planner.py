"""Runs the planner's tasks: fills in requests and writes their audio codes, and describes audio codes as a request."""

import contextlib
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from ace_tiny.checkpoint.checkpoint import NetworkWeights
from ace_tiny.checkpoint.config import TextConfig
from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.planner.generation import Completion, DescriptionDecoder, Result, TokenSampler, audio_codes, complete
from ace_tiny.planner.prompts import ChatTemplates, PlannerTokenizer, is_instrumental, known_fields
from ace_tiny.progress import Progress, no_progress
from ace_tiny.prompt import INSTRUMENTAL, MAX_CHARACTERS, Prompt
from ace_tiny.request import CODE_RATE, MAX_DURATION_S, MAX_SEED, Request

if TYPE_CHECKING:
  from ace_tiny.planner.qwen3 import PlannerNetwork

UNPLANNED_TASKS = ("cover", "cover-nofsq", "repaint", "extract")  # The source says what the music is.
PROMPT_TOKENS = 4096
LYRIC_TOKENS = 2048
UNDERSTOOD_LYRIC_TOKENS = 4096
MAX_BATCH = 4  # A larger batch is split, which bounds the KV cache.
UNDERSTAND_SAMPLING = {"lm_temperature": 0.3, "lm_top_p": 1.0}
DESCRIBING, CODING = 0, 1  # Each phase has a stream of random numbers of its own.


class Planner:
  """Plans requests with one language model, on one thread. The device opens and the weights load on first use."""

  def __init__(self, weights: NetworkWeights[TextConfig], choice: ModelChoice):
    self._weights = weights
    self._choice = choice
    self.tokens = PlannerTokenizer(weights)
    self.prompts = ChatTemplates(self.tokens)
    self._network: PlannerNetwork | None = None

  def network(self, progress: Progress) -> "PlannerNetwork":
    """The network on the device, which the first call loads."""
    if self._network is None:
      from ace_tiny.kernels.devices import open_kernels
      from ace_tiny.planner.qwen3 import PlannerNetwork  # Only now, so that bad input does not wait for tinygrad.

      ops = open_kernels(self._choice.precision, self._choice.kernels, self._choice.graphs)
      self._network = PlannerNetwork(self._weights, ops, lambda done, total: progress("loading the planner", done, total))
    return self._network

  def close(self) -> None:
    """Frees the network. It loads again if it is used again."""
    if self._network:
      self._network.close()
    self._network = None

  def check(self, request: Request) -> None:
    """Refuses what `plan` would, without loading anything."""
    if _is_planned(request):
      request.prompt()
      count = max(len(self.prompts.generate(request)), len(self.prompts.generate_null(request)))
      if count > PROMPT_TOKENS:
        raise BadInput(f"The caption and lyrics come to {count:,} tokens, and the planner reads {PROMPT_TOKENS:,}. Shorten them.")

  def plan(self, request: Request, progress: Progress = no_progress, *, codes: bool = True) -> list[Request]:
    """Returns `lm_batch_size` requests with consecutive seeds. Each is what it would be if it were planned alone."""
    self.check(request)
    if not _is_planned(request):
      return _split_batch(request)
    plans = _split_batch(replace(request, lm_model=self._weights.store.path.name))

    is_complete = request.bpm and request.duration and request.keyscale and request.timesignature and request.lyrics.strip()
    if request.lm_mode != "generate" or not is_complete:
      completions = [self._description_completion(plan) for plan in plans]
      descriptions = self._complete(completions, self.tokens.prose, request.lm_cfg_scale, progress, "planning")
      plans = list(map(_filled, plans, descriptions))
    if request.lm_mode != "generate" or not codes:
      return [replace(plan, lm_mode="generate") for plan in plans]

    code_completions = [self._codes_completion(plan) for plan in plans]
    total = max(completion.max_tokens for completion in code_completions)
    written = self._complete(code_completions, self.tokens.codes, request.lm_cfg_scale, progress, "writing audio codes", total)
    return [replace(plan, audio_codes=",".join(map(str, each))) for plan, each in zip(plans, written, strict=True)]

  def describe(self, prompt: Prompt, seed: int | None, progress: Progress = no_progress, *, enrich: bool = True) -> Prompt:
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

  def understand(self, codes: Sequence[int], request: Request | None = None, progress: Progress = no_progress) -> Request:
    """A request that describes these codes, and holds them. Of `request` only the seeds and the sampling count."""
    if not 0 < len(codes) <= MAX_DURATION_S * CODE_RATE:
      raise BadInput(f"There are {len(codes) / CODE_RATE:g} s of music to understand. Give 0.2 to {MAX_DURATION_S} s.")
    request = _seeded(request or Request())
    sampling = {name: value for name, value in UNDERSTAND_SAMPLING.items() if getattr(request, name) == getattr(Request(), name)}
    sampler = _sampler(replace(request, **sampling), DESCRIBING)
    known = Request(
      duration=len(codes) / CODE_RATE, audio_codes=",".join(map(str, codes)), seed=request.seed, lm_seed=request.lm_seed
    )
    decoder = DescriptionDecoder(self.tokens, sampler, known_fields(known), True, UNDERSTOOD_LYRIC_TOKENS)
    completion = Completion([self.prompts.understand(codes)], decoder.reply(), decoder.max_tokens)
    [description] = self._complete([completion], self.tokens.prose, 1, progress, "listening")
    return _filled(known, description)

  def _description_completion(self, request: Request) -> Completion[dict[str, str]]:
    """Phase 1: the metadata, the caption and the lyrics. Guidance would distort free text, so it is off for that."""
    mode = request.lm_mode
    has_lyrics = bool(request.lyrics.strip())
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
    decoder = DescriptionDecoder(self.tokens, _sampler(request, DESCRIBING), given, caption, lyrics * LYRIC_TOKENS)
    return Completion(prompts, decoder.reply(), decoder.max_tokens)

  def _codes_completion(self, request: Request) -> Completion[list[int]]:
    """Phase 2: the audio codes."""
    count = max(1, int(request.duration * CODE_RATE))
    prompts = [self.prompts.codes(request), *([self.prompts.codes_null(request)] if request.lm_cfg_scale > 1 else [])]
    return Completion(prompts, audio_codes(self.tokens, _sampler(request, CODING), count), count)

  def _complete(
    self, completions: list[Completion[Result]], head: range, scale: float, progress: Progress, stage: str, max_tokens: int = 0
  ) -> list[Result]:
    """Generates the replies in batches. `max_tokens` is the most that one will draw, or 0 if that is not known."""
    batches = [completions[first : first + MAX_BATCH] for first in range(0, len(completions), MAX_BATCH)]
    results = []
    for number, batch in enumerate(batches):

      def on_pass(drawn: int, before: int = number * max_tokens) -> None:
        progress(stage, before + drawn, len(batches) * max_tokens)

      results += complete(self.network(progress), batch, head, scale, on_pass)
    return results


def plan_all(requests: Sequence[Request], choice: ModelChoice, name: str = "", progress: Progress = no_progress) -> list[Request]:
  """Plans each request by the planner `name`, or else by its `lm_model`. All are checked first, and no planner stays loaded."""
  models = [("" if name else request.lm_model) if _is_planned(request) else None for request in requests]
  planners = {model: Planner(locate_planner(choice, name, model), choice) for model in dict.fromkeys(models) if model is not None}
  for model, request in zip(models, requests, strict=True):
    if model is not None:
      planners[model].check(request)

  plans = {i: _split_batch(request) for i, request in enumerate(requests) if models[i] is None}
  for model, planner in planners.items():
    with contextlib.closing(planner):
      plans |= {i: planner.plan(request, progress) for i, request in enumerate(requests) if models[i] == model}
  return [plan for i in sorted(plans) for plan in plans[i]]


def _split_batch(request: Request) -> list[Request]:
  """A request for each item of the batch, with consecutive seeds."""
  request = _seeded(request)
  return [
    replace(request, lm_batch_size=1, seed=(request.seed + i) & MAX_SEED, lm_seed=(request.lm_seed + i) & MAX_SEED)
    for i in range(request.lm_batch_size)
  ]


def _is_planned(request: Request) -> bool:
  return request.lm_mode != "generate" or not (request.codes() or request.extend or request.task_type in UNPLANNED_TASKS)


def _seeded(request: Request) -> Request:
  """The planner's seed follows the track's, so that one number repeats both."""
  seed = secrets.randbits(32) if request.seed < 0 else request.seed
  return replace(request, seed=seed, lm_seed=seed if request.lm_seed < 0 else request.lm_seed)


def _sampler(request: Request, stream: int) -> TokenSampler:
  rng = np.random.default_rng([request.lm_seed, stream])
  return TokenSampler(request.lm_temperature, request.lm_top_k, request.lm_top_p, rng)


def _filled(request: Request, written: dict[str, str]) -> Request:
  """The request with the fields that the planner wrote."""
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
