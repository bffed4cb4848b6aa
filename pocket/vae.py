"""What each of the 64 latent channels means, and an Oobleck autoencoder for them whose weights are computed, not trained.

A channel is the loudness of one note on one instrument, a drum hit, or a clock. A partial at a multiple of the frame rate has the
same phase in every frame, so a latent need only hold its loudness. A pitch is therefore named by its multiple of 25 Hz. These
multiples are D major and D minor in just intonation, with A at 450 Hz.

The decoder's first upsampler holds an 80 ms stereo wavetable for each latent channel, and the others only interleave samples.
The encoder mirrors it, with analysis filters that are the wavetables' dual basis. Snake and the residual units are off.
"""

import msgspec
import numpy as np

from ace_tiny.checkpoint.config import VaeConfig
from ace_tiny.checkpoint.tensor_shapes import vae_shapes
from ace_tiny.units import CHANNELS, FRAME_RATE, FRAME_SAMPLES, LATENT_CHANNELS, SAMPLE_RATE
from composer.music.loudness import Doubles
from pocket import configs

BASS_PITCHES = (3, 4, 5, 6, 9)
CHORD_PITCHES = (12, 14, 15, 16, 18, 19, 20, 21, 27, 45)
LEAD_PITCHES = (24, 27, 28, 30, 32, 36, 38, 40, 42, 45, 48)
PITCHES = {"bass": BASS_PITCHES, "keys": CHORD_PITCHES, "strings": CHORD_PITCHES, "flute": LEAD_PITCHES, "synth": LEAD_PITCHES}
DRUM_OFFSETS = {"kick": 2, "snare": 2, "hat": 2, "tom": 1}  # With two, a hit can start on a frame or half a frame later.

# A clock is two channels: the cosine and the sine of the position in a cycle of so many beats. They tell the DiT where it is
# in the beat, the bar and the phrase. The slow ones are the strongest, so that the sampler settles them first.
CLOCK_AMPLITUDES = {16: 4.0, 8: 3.0, 4: 3.0, 2: 2.0, 1: 2.0}
FULL_LEVEL = 5.0  # the latent of a note at its loudest

NAMES = [
  *((instrument, pitch) for instrument, pitches in PITCHES.items() for pitch in pitches),
  *((drum, offset) for drum, offsets in DRUM_OFFSETS.items() for offset in range(offsets)),
  *((part, beats) for beats in CLOCK_AMPLITUDES for part in ("cosine", "sine")),
]
CHANNEL = {name: index for index, name in enumerate(NAMES)}
CLOCKS = slice(LATENT_CHANNELS - 2 * len(CLOCK_AMPLITUDES), LATENT_CHANNELS)

# C latent channels, S samples of two frames, L left and right

TIMES_S = np.arange(2 * FRAME_SAMPLES) / SAMPLE_RATE
HANN_S = np.sin(np.pi * (np.arange(2 * FRAME_SAMPLES) + 0.5) / (2 * FRAME_SAMPLES)) ** 2
PARTIALS = {
  "bass": [0.15, 0.06, 0.03, 0.012, 0.006],
  "keys": [0.065, 0.022, 0.006, 0.008, 0.0, 0.002],
  "strings": [0.04 * k**-1.1 for k in range(1, 15)],
  "flute": [0.1, 0.014, 0.02, 0.003, 0.004],
  "synth": [0.075 * k**-1.2 * (1 if k % 2 else 0.6) for k in range(1, 13)],
}
PANS = {"keys": -0.35, "flute": 0.3, "synth": -0.15, "hat": 0.35, "tom": -0.25}
WIDTHS = {"bass": 0.0, "keys": 0.5, "strings": 1.2, "flute": 0.3, "synth": 0.7}  # radians between a partial's two sides
HIGHEST_HZ = 15_000
PILOT_HZ, PILOT_SPACING_HZ, PILOT_LEVEL = 19_500, 100, 0.004  # The clocks ride on tones too high and too faint to be heard.
SNAKE_OFF = 30.0  # the logarithm of beta
NO_DEVIATION = -20.0  # The posterior's deviation is the softplus of this.


def wavetables(rng: np.random.Generator) -> Doubles:
  """[C, S, L]: what one unit of each latent channel sounds like."""
  hits = {drum: _hit(drum, rng) for drum in ("kick", "snare", "hat", "tom")}
  tables = []
  for channel, (name, number) in enumerate(NAMES):
    if name in PARTIALS:
      table_SL = _note(name, number * FRAME_RATE, rng)
    elif name in hits:
      table_SL = np.roll(hits[name], number * FRAME_SAMPLES // 2, axis=0)
    else:
      pilot_hz = PILOT_HZ + PILOT_SPACING_HZ * (channel - CLOCKS.start)
      table_SL = (PILOT_LEVEL * HANN_S * np.sin(2 * np.pi * pilot_hz * TIMES_S))[:, None]
    pan = PANS.get(name, 0)
    tables.append(table_SL * np.sqrt([1 - pan, 1 + pan]) / FULL_LEVEL)
  return np.array(tables)


def analysis_filters(tables_CSL: Doubles) -> Doubles:
  """The encoder's filters. Each answers 1 to its own wavetable, and 0 to every other one of this frame and its two neighbours."""
  padded = np.pad(tables_CSL, ((0, 0), (FRAME_SAMPLES, FRAME_SAMPLES), (0, 0)))
  shifted = np.concatenate([padded[:, frame * FRAME_SAMPLES :][:, : 2 * FRAME_SAMPLES] for frame in (1, 0, 2)])
  return np.linalg.pinv(shifted.reshape(len(shifted), -1)).T[:LATENT_CHANNELS].reshape(tables_CSL.shape)


def weights(rng: np.random.Generator) -> dict[str, Doubles]:
  """All the VAE's tensors, by the checkpoint's keys."""
  config, tables_CSL = msgspec.convert(configs.VAE, VaeConfig), wavetables(rng)
  tensors = {name: np.full(shape, SNAKE_OFF if name.endswith("beta") else 0.0) for name, shape in vae_shapes(config).items()}

  def place(name: str, kernel: Doubles) -> None:
    tensors[f"{name}.weight_v"][: len(kernel), : kernel.shape[1]] = kernel

  for name, channels in {"decoder.conv1": 64, "decoder.conv2": 2, "encoder.conv1": 2, "encoder.conv2": 64}.items():
    taps = tensors[f"{name}.weight_v"].shape[2]
    place(name, np.eye(channels)[:, :, None] * (np.arange(taps) == taps // 2))
  tensors["encoder.conv2.bias"][LATENT_CHANNELS:] = NO_DEVIATION

  *strides, last_stride = config.downsampling_ratios
  row_values = CHANNELS
  for i, stride in enumerate(strides):  # Between these blocks, a row's channels hold consecutive stereo samples.
    interleave = np.eye(stride * row_values).reshape(-1, stride, row_values).transpose(0, 2, 1)
    for name in (f"encoder.block.{i}.conv1", f"decoder.block.{len(strides) - i}.conv_t1"):
      place(name, np.pad(interleave, ((0, 0), (0, 0), (stride // 2, stride // 2))))
    row_values *= stride
  for name, kernel in {
    "decoder.block.0.conv_t1": tables_CSL,
    f"encoder.block.{len(strides)}.conv1": analysis_filters(tables_CSL),
  }.items():
    place(name, kernel.reshape(LATENT_CHANNELS, 2 * last_stride, row_values).transpose(0, 2, 1))

  for name in [name.removesuffix("_v") for name in tensors if name.endswith("weight_v")]:
    gain = tensors[f"{name}_g"] = np.sqrt(np.square(tensors[f"{name}_v"]).sum(axis=(1, 2), keepdims=True))
    tensors[f"{name}_v"][gain.ravel() == 0, 0, 0] = 1  # Weight norm divides by this row's length.
  return tensors


def _note(instrument: str, pitch_hz: int, rng: np.random.Generator) -> Doubles:
  tone_SL = np.zeros((len(TIMES_S), CHANNELS))
  for k, amplitude in enumerate(PARTIALS[instrument][: HIGHEST_HZ // pitch_hz], 1):
    phases_L = rng.uniform(0, 2 * np.pi) + WIDTHS[instrument] * rng.choice([-0.5, 0.5]) * np.array([-1, 1])
    tone_SL += amplitude * np.sin(2 * np.pi * k * pitch_hz * TIMES_S[:, None] + phases_L)
  return np.asarray(HANN_S[:, None] * tone_SL * min(1, 1000 / pitch_hz))


def _hit(drum: str, rng: np.random.Generator) -> Doubles:
  """A drum's wavetable. It is over in 60 ms, so that it still fits when it starts half a frame late."""
  t = TIMES_S[:, None]

  def falling(end_hz: float, cycles: float) -> Doubles:
    return np.asarray(np.sin(2 * np.pi * (end_hz * t + cycles * (1 - np.exp(-t / 0.012)))))

  def noise(lowest_hz: float, highest_hz: float, decay_s: float) -> Doubles:
    hz = np.fft.rfftfreq(len(t), 1 / SAMPLE_RATE)[:, None]
    spectrum = np.fft.rfft(rng.normal(size=(len(t), 1)) + 0.4 * rng.normal(size=(len(t), CHANNELS)), axis=0)
    band = np.fft.irfft(spectrum * (hz > lowest_hz) * (hz < HIGHEST_HZ) / (1 + (hz / highest_hz) ** 2), axis=0)
    return np.asarray(band / band.std() * np.exp(-t / decay_s))

  if drum == "kick":
    sound = 0.42 * falling(48, 1.7) + 0.03 * noise(500, 3000, 0.003)
  elif drum == "snare":
    sound = 0.11 * noise(300, 6000, 0.03) + 0.15 * falling(185, 0.5) * np.exp(-t / 0.025)
  elif drum == "hat":
    sound = 0.045 * noise(6000, 14_000, 0.016)
  else:
    sound = 0.28 * falling(88, 0.8) + 0.05 * noise(150, 1200, 0.012)
  return np.asarray(sound * np.clip((0.06 - t) / 0.025, 0, 1))
