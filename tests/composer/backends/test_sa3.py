import importlib.util

import numpy as np
import pytest
import soxr

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.backends.base import BACKENDS, BackendSpec
from composer.protocol.worker import Compose
from tests.composer.rig import RATE, Simulation, run_config
from tests.material import rel_rmse

FRAME = 1920


def spec(model, **choice):
  return BackendSpec(BACKENDS["sa3"], ModelChoice(str(model), **choice))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
  """Seeded and tiny, at the real rate and frame length, and saved as the text-to-audio pipeline, as the converter does."""
  torch, diffusers, transformers = map(pytest.importorskip, ("torch", "diffusers", "transformers"))
  torch.manual_seed(0)
  vocabulary = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"▁abcdefghijklmnopqrstuvwxyz0123456789"]
  heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
  text = {"vocab_size": len(vocabulary), "hidden_size": 16, "intermediate_size": 16, **heads}
  widths = {"io_channels": 8, "local_add_cond_dim": 9, "embed_dim": 16, "cond_token_dim": 16, "global_cond_dim": 16}
  pipeline = diffusers.StableAudio3Pipeline(
    vae=diffusers.AutoencoderSAME(
      patch_size=2048,
      encoder_channels=8,
      encoder_c_mults=[2],
      encoder_strides=[2],
      encoder_transformer_depths=[1],
      latent_dim=8,
      dim_heads=8,
    ),
    text_encoder=transformers.T5GemmaEncoderModel(
      transformers.T5GemmaConfig(encoder=text, decoder=text, vocab_size=len(vocabulary), is_encoder_decoder=False)
    ),
    tokenizer=transformers.GemmaTokenizer({token: number for number, token in enumerate(vocabulary)}),
    duration_embedder=diffusers.StableAudio3DurationEmbedder(16, 8),
    transformer=diffusers.StableAudio3DiTModel(depth=2, num_heads=2, num_memory_tokens=2, **widths),
    scheduler=diffusers.FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, stochastic_sampling=True),
  )
  for weight in (*pipeline.vae.parameters(), *pipeline.transformer.parameters()):  # Many start at zero, which would hide inputs.
    weight.data += 0.1 * torch.randn_like(weight)
  for name, weight in pipeline.transformer.named_parameters():  # Or else the kept sound's effect is near rounding.
    weight.data *= 30 if name.endswith("to_local_embed.0.weight") else 10 if name.endswith("proj_out.weight") else 1
  pipeline.save_pretrained(folder := tmp_path_factory.mktemp("sa3"))
  return folder


@pytest.fixture(scope="module")
def backend(checkpoint):
  spec(checkpoint).fetch()
  return spec(checkpoint).load()


def test_a_continuation_is_the_pipelines_own_after_the_kept_sound(checkpoint, backend):
  import diffusers
  import torch

  kept = np.random.default_rng(0).normal(0, 0.1, (300 * FRAME, 2)).astype(np.float32)
  request = Compose(serial=2, prompt=Prompt("calm", bpm=90), seed=5, window_frames=500, prefix=kept.reshape(300, -1))
  state, pcm = backend.compose(request, lambda stage: None)

  context = soxr.resample(np.concatenate([kept, np.zeros((8 * RATE, 2), np.float32)]), RATE, 44_100)
  mask = (torch.arange(216) < 129).float()[None, None]  # 20 s and 12 s, in frames of 4096 samples at 44.1 kHz
  pipeline = diffusers.StableAudio3InpaintPipeline.from_pretrained(checkpoint)
  audio = pipeline("calm, 90 BPM", 20.0, torch.tensor(context.T)[None], mask, generator=torch.Generator().manual_seed(5)).audios
  want = soxr.resample(audio[0].T.numpy(), 44_100, RATE)

  assert (state.shape, pcm.shape) == ((212, 2 * FRAME), (200 * FRAME, 2))
  assert rel_rmse(pcm[12 * FRAME :], want[300 * FRAME : 488 * FRAME]) < 1e-5
  np.testing.assert_allclose(pcm[:10], kept[288 * FRAME :][:10], atol=1e-3)
  other = Compose(serial=3, prompt=request.prompt, seed=5, window_frames=500, prefix=-request.prefix)
  assert rel_rmse(backend.compose(other, lambda stage: None)[1][12 * FRAME :], pcm[12 * FRAME :]) > 1e-3


def test_it_plays_through_the_daemon_with_no_seam_in_the_timeline(backend):
  bench = Simulation(run_config(65), backend).run()
  assert (bench.status.seconds, bench.status.sections, bench.status.rejected_sections) == (65, 3, 0)
  assert np.array_equal(bench.spliced("pcm").ravel(), bench.spliced("state").ravel())
  assert backend.provenance()["backend"] == "sa3"


def test_a_wrong_choice_is_refused_before_the_load(checkpoint):
  with pytest.raises(BadInput, match="model_index"):
    spec("miniature").fetch()
  with pytest.raises(BadInput, match="no int8"):
    spec(checkpoint, precision="int8").fetch()


def test_the_missing_extra_is_named(monkeypatch):
  monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
  with pytest.raises(BadInput, match=r"ace-tiny\[sa3\]"):
    spec("anything").fetch()
