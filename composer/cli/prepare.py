"""`prepare`: composes a bank of music ahead, or encodes a caption for every role and writes it as an identity file."""

import contextlib
import logging
import secrets
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from ace_tiny.checkpoint.locate import locate, locate_planner
from ace_tiny.checkpoint.model_choice import is_stable_audio
from ace_tiny.cli.options import (
  OUTPUT_FILE,
  SEED,
  Finite,
  json_option,
  model_options,
  planner_option,
  print_json,
  prompt_options,
  require_outputs,
)
from ace_tiny.cli.progress import progress_bar
from ace_tiny.errors import BadInput, Failure
from ace_tiny.planner.planner import Planner
from ace_tiny.prompt import Prompt
from ace_tiny.system.clock import awake_s
from ace_tiny.system.files import writing
from composer import events
from composer.backends import sa3
from composer.backends.ace import CachedConditions
from composer.backends.base import GEOMETRY, BackendSpec
from composer.backends.identity_file import Identity
from composer.bank.clip import BYTES_PER_S
from composer.bank.folder import LIMIT_SETTING
from composer.bank.growth import BankGrower, bank_targets, level_targets, target_name
from composer.bank.store import Bank
from composer.cli.bank_options import BankOptions, bank_options, chosen_targets, state_option
from composer.cli.options import model_composer_option
from composer.cli.run_options import grouped
from composer.cli.terminal import narrate
from composer.daemon.run_config import RunConfig, read_reference
from composer.daemon.session import MAX_WORKER_FAILURES, TICK_S
from composer.daemon.supervisor import Delivered, WorkerSupervisor
from composer.music.acceptance import SectionRejected
from composer.music.requests import MAX_REJECTIONS
from composer.music.roles import ROLES
from composer.music.score import MusicTarget
from composer.protocol.sockets import IPC, runtime_folder
from composer.protocol.worker import Hello, Ready, Section
from composer.worker.service import Deadlines

DEFAULT_MINUTES = 5.0
SECTION_S = GEOMETRY.opening_frames * GEOMETRY.frame_s  # more than a state can end up over what was asked for

log = logging.getLogger(__name__)


@click.command()
@prompt_options
@bank_options
@click.option(
  "--minutes",
  type=Finite(0, 100_000, min_open=True),
  metavar="N",
  help=f"Compose until the bank holds this much of each state, or of each of a drive's roles.  [default: {DEFAULT_MINUTES:g}]",
)
@state_option
@click.option("--out", type=OUTPUT_FILE, help="Compose nothing, and write CAPTION's identity to this safetensors file.")
@click.option(
  "--plan", is_flag=True, help="With --out, first let the planner enrich the caption, and choose tempo, key and metre."
)
@planner_option
@click.option("--seed", type=SEED, help="Of the music, or with --plan of the planner.  [default: random]")
@model_options()
@model_composer_option
@json_option
@grouped(options=BankOptions)
def prepare(
  options: BankOptions,
  minutes: float | None,
  states: tuple[str, ...],
  out: Path | None,
  plan: bool,
  planner: str,
  seed: int | None,
  as_json: bool,
) -> None:
  """Compose music ahead for a score or a drive, or encode CAPTION for `play --identity`.

  With --score or --minutes it fills the bank, from which `play` changes state on the next beat, however slow the machine. It may
  be stopped at any time, and goes on from what is there.
  """
  for_bank = options.score_name or options.identity_file or minutes or states
  if out and for_bank:
    raise BadInput("--out writes a caption's identity, and the bank is kept in the cache. Leave out --out to fill the bank.")
  if for_bank and (plan or planner):
    raise BadInput("--plan and --planner are for an identity. Write one with --out, and give it here with --identity.")
  if for_bank:
    report = _fill_bank(options, 60 * (minutes or DEFAULT_MINUTES), states, secrets.randbelow(2**31) if seed is None else seed)
  else:
    report = _write_identity(options, out, plan, planner, seed)
  if as_json:
    print_json({"passed": True, **report})


def _fill_bank(options: BankOptions, wanted_s: float, states: tuple[str, ...], seed: int) -> dict[str, object]:
  config = options.config(seed)
  targets, levels = chosen_targets(config.score, states), level_targets(config.score)
  chosen_states = {target.state for target in targets}
  targets += [target for target in levels if target.state in chosen_states]
  bank = options.bank(config, prepared=True)
  held_s = {target: bank.seconds(target) for target in [*bank_targets(config.score), *levels, *targets]}
  ends_s = [wanted_s + SECTION_S if target in targets and seconds < wanted_s else seconds for target, seconds in held_s.items()]
  needed_bytes = BYTES_PER_S * sum(ends_s)
  if needed_bytes > bank.folder.max_bytes:
    sizes = f"{needed_bytes / 1e9:.2g} GB, and the bank's limit is {bank.folder.max_bytes / 1e9:g} GB"
    raise BadInput(f"That much music takes {sizes}. Ask for fewer --minutes, or raise {LIMIT_SETTING}.")

  for target in targets:
    bank.keep(target)
  if any(held_s[target] < wanted_s for target in targets):
    Preparation(bank, targets, wanted_s).run(config, BackendSpec.of(options.choice))
  seconds = {levels.get(target) or target_name(target): round(bank.seconds(target), 2) for target in targets}
  log.info("The bank holds %s.", ", ".join(f"{held / 60:.1f} min of {name}" for name, held in seconds.items()))
  return {"folder": str(bank.folder.path), "seconds": seconds}


@dataclass(frozen=True)
class Preparation:
  """Keeps a worker composing, for the target that has least, until each has `wanted_s`."""

  bank: Bank
  targets: list[MusicTarget]
  wanted_s: float

  def run(self, config: RunConfig, worker: BackendSpec) -> None:
    before_s = self._held_s()
    with _supervised(worker, config.hello(paced=False)) as supervisor, progress_bar() as progress:
      progress("loading", 0, 0)
      delivered = _deliveries(supervisor)
      grower = BankGrower(self.bank, next(each for each in delivered if isinstance(each, Ready)), config.seed)
      began_s, serial = awake_s(), 0
      while target := grower.neediest(self.targets, self.wanted_s):
        if grower.rejections(target) >= MAX_REJECTIONS:
          cause = f"{MAX_REJECTIONS} sections of {target_name(target)} in a row were unfit to play."
          raise Failure(f"{cause} What was composed is kept. Try another caption, or --precision fp32.")
        held_s, total_s = self._held_s(), len(self.targets) * self.wanted_s
        left_s = (total_s - held_s) * (awake_s() - began_s) / (held_s - before_s) if held_s > before_s else None
        eta = "" if left_s is None else f", about {left_s / 60:.0f} min to go" if left_s > 90 else f", about {left_s:.0f} s to go"
        progress(f"composing {target_name(target)}{eta}; seconds in the bank", round(held_s), round(total_s))

        serial += 1
        supervisor.submit(grower.request(target, serial).request)
        try:
          grower.on_section(next(each for each in delivered if isinstance(each, Section)))
        except SectionRejected as reason:
          log.warning("Rejected a section of %s: %s.", target_name(target), reason)
        if self.bank.error:
          raise Failure(f"{self.bank.error} What was composed is kept.")

  def _held_s(self) -> float:
    return sum(min(self.bank.seconds(target), self.wanted_s) for target in self.targets)


@contextlib.contextmanager
def _supervised(worker: BackendSpec, hello: Hello) -> Iterator[WorkerSupervisor]:
  with tempfile.TemporaryDirectory(prefix="run-", dir=runtime_folder()) as folder:
    supervisor = WorkerSupervisor(worker, f"{IPC}{folder}/worker", hello, events.EventLog(awake_s, [narrate]), Deadlines())
    with contextlib.closing(supervisor):
      yield supervisor


def _deliveries(supervisor: WorkerSupervisor) -> Iterator[Delivered]:
  """All that the worker sends. One that is lost is replaced, and given the same request."""
  while supervisor.failures < MAX_WORKER_FAILURES:
    yield from supervisor.poll()
    time.sleep(TICK_S)
  raise Failure(f"The worker failed {MAX_WORKER_FAILURES} times in a row. Run `ace-tiny doctor`, or try --kernels plain.")


def _write_identity(options: BankOptions, out: Path | None, plan: bool, planner: str, seed: int | None) -> dict[str, object]:
  prompt, choice = options.prompt, options.choice
  if prompt is None:
    raise BadInput(
      'There is no caption. Give one, as in: ace-tiny prepare "warm synthwave" --out synthwave.safetensors, or a --score.'
    )
  if out is None:
    raise BadInput("There is nothing to do. Add --out FILE for an identity, or --minutes N to compose for a drive.")
  if not plan and (planner or seed is not None):
    raise BadInput("--planner and --seed are for the planner. Add --plan.")
  if choice.adapter:
    raise BadInput("An identity is the same with any adapter. Give --adapter to `play`.")
  require_outputs(out)

  if not is_stable_audio(choice):
    identity = _ace_identity(options, prompt, plan, planner, seed)
  elif plan or options.ref_audio:
    raise BadInput("Stable Audio 3 has no planner, and takes no timbre. Leave out --plan and --ref-audio.")
  else:
    identity = sa3.identity(prompt, ROLES, choice)
  with writing(out) as scratch:
    scratch.write_bytes(identity.to_bytes())
  log.info("Wrote %s.", out)
  return {"out": str(out)}


def _ace_identity(options: BankOptions, prompt: Prompt, plan: bool, planner: str, seed: int | None) -> Identity:
  choice = options.choice
  reference = read_reference(options.ref_audio) if options.ref_audio else None
  checkpoint = locate(choice)
  if plan:  # With no audio codes: they describe one song of one length, and an identity plays for ever.
    with contextlib.closing(Planner(locate_planner(choice, planner), choice)) as model, progress_bar() as progress:
      prompt = model.describe(prompt, seed, progress)
    log.info("Planned %s bpm in %s: %s", prompt.bpm, prompt.keyscale, prompt.caption)

  from ace_tiny.engine.engine import Engine  # Late, so that `--help` and bad input do not wait for tinygrad.

  return CachedConditions(Engine(checkpoint, choice), GEOMETRY).identity(prompt, ROLES, reference, lambda stage: None)
