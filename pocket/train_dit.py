"""Trains the DiT by flow matching on the generator's windows, from short ones to the composer's, and then for a steady beat."""

from typing import Any

import diffusers
import numpy as np
import torch

from ace_tiny.sampling.sampler import Sampling, schedule
from ace_tiny.units import LATENT_CHANNELS
from pocket import configs, examples
from pocket.optimizer import fit
from pocket.vae import CLOCKS, NAMES

STEPS, RATE, BATCH_FRAMES = 3600, 4e-3, 5120
# Up to this share of the steps, windows have one of these lengths. Short ones are cheaper, and more of them fit in a batch.
CURRICULUM = {0.15: (256,), 0.45: (256, 512, 512), 1.0: (320, 512, 852, 1280)}
CONDITION_NOISE = 0.04
STEADY_STEPS, STEADY_RATE, STEADY_LENGTHS = 900, 2e-3, (512, 852, 1280)
STEADY_CLOCK_GAIN, STEADY_NO_TEMPO_SHARE, DRIFT_FRAMES = 3, 0.35, 5
# For each group of channels, its weight in the loss and its longest lag. Short notes have little energy, and are found late.
GROUPS = {
  ("cosine", "sine"): (0.6, 0.3),
  ("bass", "keys", "strings"): (1.0, 0.7),
  ("flute", "synth"): (1.5, 1.0),
  ("kick", "snare", "hat", "tom"): (2.5, 1.5),
}
GROUP_C = [index for name, _ in NAMES for index, names in enumerate(GROUPS) if name in names]
WEIGHT_C, MAX_LAG_C = torch.tensor(list(GROUPS.values()))[GROUP_C].T


def new_network() -> Any:
  """A DiT that starts out passing the noise straight through, with each layer's output small."""
  network = diffusers.AceStepTransformer1DModel.from_config(configs.DIT)
  with torch.no_grad():
    identity = torch.eye(128).reshape(128, 2, 64).transpose(1, 2)
    network.proj_in_conv.weight[:128] *= 0.2
    network.proj_in_conv.weight[:128, 128:] += 0.5 * identity
    network.proj_out_conv.weight.mul_(0.1)[:128] += identity
    for name, weight in network.named_parameters():
      if any(part in name for part in ("to_out", "down_proj", "linear_2", "time_proj")):
        weight *= 0.2
      if name.startswith("layers.") and name.endswith("scale_shift_table"):
        weight[0, [2, 5]] = 1  # the gates
  return network


def loss(network: Any, rng: np.random.Generator, frames: int, steadying: bool = False) -> Any:
  """The loss on a new batch of windows of this length. `steadying` stresses the beat."""
  no_tempo_share = STEADY_NO_TEMPO_SHARE if steadying else examples.NO_TEMPO_SHARE
  batch = [examples.draw(rng, frames, no_tempo_share) for _ in range(BATCH_FRAMES // frames)]
  clean = torch.tensor(np.stack([example.clean_FC for example in batch]))
  context = torch.tensor(np.stack([example.context for example in batch]))
  # Most rows of a real condition are blank, since the text encoder writes the controls only into the prompt's last ones.
  condition = torch.zeros(len(batch), round(2 ** rng.uniform(2, 5.5)), configs.DIT["hidden_size"])
  condition[:, 0] = torch.tensor(np.stack([example.controls.row() for example in batch]))
  condition += CONDITION_NOISE * torch.rand(len(batch), 1, 1) * torch.randn_like(condition)
  t, noise = _times(rng, len(batch)), torch.randn_like(clean)
  t_B11, new = t[:, None, None], context[:, :, LATENT_CHANNELS:] > 0
  shown, weight_C = _drifting(rng, clean, new[:, :, 0], t) if steadying else clean, WEIGHT_C.clone()
  weight_C[CLOCKS] *= STEADY_CLOCK_GAIN if steadying else 1
  x = torch.lerp(torch.where(new, _progress(rng, t_B11, frames), 1) * shown, noise, t_B11)
  velocity = network(x, t, t, condition, context, return_dict=False)[0]
  errors = (weight_C * (velocity - (x - clean) / t_B11).square()).mean(dim=(1, 2))
  return errors.sqrt().mean()  # The root keeps hard examples from drowning the rest.


def _times(rng: np.random.Generator, count: int) -> Any:
  """Mostly the sampler's own, with the first and the last twice as often: one sets the beat, and the other leaves the hiss."""
  times = schedule(Sampling().steps, Sampling().shift)[:-1]
  on_schedule, anywhere = rng.choice([*times, times[0], times[-1]], count), rng.uniform(0.1, 1, count)
  return torch.tensor(np.where(rng.random(count) < 0.85, on_schedule, anywhere), dtype=torch.float32)


def _progress(rng: np.random.Generator, t_B11: Any, frames: int) -> Any:
  """How much of the music the noisy latents hold, as a share of what they should.

  Eight steps always lag behind the true path, since the first ones can only guess. A model that had seen nothing but the true
  path would take that for quiet music, and end in silence.
  """
  knots = rng.random((len(t_B11), len(GROUPS), 1)) + 0.3 * rng.normal(size=(len(t_B11), len(GROUPS), frames // 128 + 2))
  places = torch.nn.functional.interpolate(torch.tensor(knots, dtype=torch.float32), frames, mode="linear")[:, GROUP_C].mT
  ratio = 1 / t_B11 - 1  # of signal to noise
  return ratio / (ratio + MAX_LAG_C * 0.02 ** places.clamp(min=0))


def _drifting(rng: np.random.Generator, clean_BFC: Any, new_BF: Any, t_B: Any) -> Any:
  """The music with its new frames rushing and dragging, the more so the earlier the step.

  The first steps can only guess where the far beats fall. A model that had seen nothing but steady music would keep the guess.
  """
  count, frames, _ = clean_BFC.shape
  knots = torch.tensor(rng.normal(size=(count, 1, frames // rng.integers(40, 160) + 2)), dtype=torch.float32)
  depth_BF = torch.nn.functional.avg_pool1d(new_BF.float(), 81, 1, 40).sub(0.5).clamp(min=0) * 2  # 0 at a kept frame
  size_B1 = DRIFT_FRAMES * t_B[:, None] ** 4 * 1.6 * torch.rand(count, 1)
  drift_BF = size_B1 * depth_BF * torch.nn.functional.interpolate(knots, frames, mode="linear")[:, 0]
  places = (torch.arange(frames) + drift_BF).clamp(0, frames - 1.001)[:, :, None].expand_as(clean_BFC)
  return torch.lerp(clean_BFC.gather(1, places.long()), clean_BFC.gather(1, places.long() + 1), places.frac())


def train(rng: np.random.Generator, steps: int) -> Any:
  """The first stage."""
  network = new_network()

  def loss_at(step: int) -> Any:
    lengths = next(lengths for share, lengths in CURRICULUM.items() if step < share * steps)
    return loss(network, rng, lengths[step % len(lengths)])

  fit("DiT", network, loss_at, steps, RATE)
  return network


def steady(rng: np.random.Generator, weights: dict[str, Any], steps: int) -> Any:
  """The second stage, from the weights of the first."""
  network = new_network()
  network.load_state_dict(weights)
  fit("steadying", network, lambda step: loss(network, rng, STEADY_LENGTHS[step % len(STEADY_LENGTHS)], True), steps, STEADY_RATE)
  return network
