"""The tasks that have no official case, run by diffusers' own pipeline. What it lacks is added from the official formulas.

`python -m tests.ace_tiny.pipeline.oracle` writes the results to SAMPLE, so that the tests need no PyTorch.
"""

from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save_file

from ace_tiny.checkpoint.locate import open_folder
from ace_tiny.sampling.noise import philox_noise
from tests.material import MINIATURE, ROOT, case

SAMPLE = ROOT / "tests" / "samples" / "tasks-diffusers.safetensors"
CAPTION, SEED, KEPT_CHANNELS = "funk guitar", 5, slice(0, None, 16)
TURBO_TIMES = [1, 21 / 22, 9 / 10, 5 / 6, 3 / 4, 9 / 14, 1 / 2, 3 / 10]
COVER = "Generate audio semantic tokens based on the given conditions:"
TURBO, BASE = {"num_inference_steps": 8, "shift": 3}, {"num_inference_steps": 50, "shift": 1}


def source(name):
  if name == "outpaint":
    return np.random.default_rng(0).normal(0, 0.2, (15 * 1920, 2)).astype(np.float32)
  return case("e2e_instrumental")["latents"][0, : 61 if name == "short_cover" else 150]


UNGUIDED = {"guidance_scale": 1}
# For each: our request, and the same in the oracle's words. Those in GUIDED run on a copy whose `is_turbo` is false.
TASKS = {
  "lego": ({"task_type": "lego", "track": "guitar"} | UNGUIDED, BASE | {"task_type": "lego", "track_name": "guitar"}),
  "lego_region": (
    {"task_type": "lego", "repainting_start": 2, "repainting_end": 4, "inference_steps": 6, "guidance_scale": 5},
    BASE | {"task_type": "lego", "region": (50, 100), "injected": 3, "blend": 12, "num_inference_steps": 6, "guidance_scale": 5},
  ),
  "extract": (
    {"task_type": "extract", "track": "Backing Vocals", "caption": "", "inference_steps": 4} | UNGUIDED,
    BASE | {"task_type": "extract", "track_name": "backing_vocals", "prompt": "", "num_inference_steps": 4},
  ),
  "complete": (
    {"task_type": "complete", "track": "VOCALS | DRUMS", "inference_steps": 4} | UNGUIDED,
    BASE | {"task_type": "complete", "complete_track_classes": ["vocals", "drums"], "num_inference_steps": 4},
  ),
  "cover_nofsq": ({"task_type": "cover-nofsq"}, TURBO | {"task_type": "extract", "instruction": COVER}),
  "cover_noise": ({"cover_noise_strength": 0.27}, {"task_type": "cover", "timesteps": TURBO_TIMES[4:], "start": 3 / 4}),
  "short_cover": ({}, TURBO | {"task_type": "cover"}),
  "conservative_repaint": (
    {"repainting_start": 0.4, "repainting_end": 4, "repaint_strength": 0},
    TURBO | {"task_type": "repaint", "region": (10, 100), "injected": 7, "blend": 25},
  ),
  "aggressive_repaint": (
    {"repainting_start": 2, "repaint_strength": 1},
    TURBO | {"task_type": "repaint", "region": (50, 150), "injected": 0, "blend": 0},
  ),
  "outpaint": (
    {"repainting_start": -0.6},
    TURBO | {"task_type": "repaint", "lead": 15, "region": (0, 15), "injected": 4, "blend": 12},
  ),
  "custom_timesteps": (
    {"task_type": "text2music", "duration": 6, "custom_timesteps": "0.97, 0.6, 0.28, 0.1"},
    {"task_type": "text2music", "timesteps": [0.97, 0.6, 0.28]},
  ),
  "retake": (
    {"task_type": "text2music", "duration": 6, "retake_variance": 1 / 3, "retake_seed": 9},
    TURBO | {"task_type": "text2music", "retake": (3**0.5 / 2, 1 / 2, 9)},  # the cosine and sine of 30 degrees
  ),
  "sde": ({"task_type": "text2music", "duration": 6, "solver": "sde"}, TURBO | {"task_type": "text2music", "sde": True}),
}
GUIDED = ("lego", "lego_region", "extract", "complete")


def pipeline():
  import diffusers
  import torch
  import transformers
  from diffusers.pipelines.ace_step import modeling_ace_step as modeling

  from evidence.reference.diffusers_model import DiffusersModel

  checkpoint = open_folder(MINIATURE, "turbo")
  networks, text = DiffusersModel(checkpoint), MINIATURE / "Qwen3-Embedding-0.6B"
  encoder = networks.load(diffusers.AceStepConditionEncoder, "encoder.", {}, ("null_condition_emb", "silence_latent"))
  encoder.silence_latent = torch.tensor(checkpoint.silence[None])
  encoder.null_condition_emb = torch.nn.Parameter(torch.tensor(checkpoint.dit.read("null_condition_emb").astype(np.float32)))
  tokenizer = networks.load(modeling.AceStepAudioTokenizer, "tokenizer.", {})
  with torch.no_grad():  # Its tables of levels are not in the file, so they are taken from one that was built in earnest.
    whole = modeling.AceStepAudioTokenizer.from_config(tokenizer.config).eval()
    whole.load_state_dict(tokenizer.state_dict())
  pipe = diffusers.AceStepPipeline(
    networks.vae,
    transformers.AutoModel.from_pretrained(text, dtype=torch.float32),
    transformers.AutoTokenizer.from_pretrained(text),
    networks.dit,
    encoder,
    diffusers.FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, shift=1.0),
    whole,
    networks.load(modeling.AceStepAudioTokenDetokenizer, "detokenizer.", {}),
  )
  pipe.is_turbo = False  # This only allows guidance.
  pipe.set_progress_bar_config(disable=True)
  return pipe, networks


def run(pipe, networks, name, region=None, injected=0, blend=0, lead=0, start=None, sde=False, retake=None, **arguments):
  import torch

  given = source(name)
  if given.shape[1] == 2:
    given = networks.moments(np.pad(given, ((lead * 1920, 0), (0, 0))))[:, :64]
  clean = torch.tensor(np.concatenate([given, networks.checkpoint.silence[: max(0, 128 - len(given))]])[None])
  noise, kept = torch.tensor(philox_noise(SEED, clean.shape[1])[None]), torch.ones(1, clean.shape[1], 1, dtype=torch.bool)
  if retake:
    noise = retake[0] * noise + retake[1] * torch.tensor(philox_noise(retake[2], clean.shape[1]))
  x = noise if start is None else start * noise + (1 - start) * clean
  if region:
    kept[:, region[0] : region[1]] = False
    arguments |= {"repainting_start": (region[0] + 0.5) / 25, "repainting_end": (region[1] + 0.5) / 25}
  if arguments["task_type"] != "text2music":  # The pipeline takes only audio, so its encoder hands over the latents.
    pipe.vae.encode = lambda _: SimpleNamespace(latent_dist=SimpleNamespace(sample=lambda: clean.transpose(1, 2)))
    arguments["src_audio"] = torch.zeros(2, 1)

  def after(pipe, step, t, tensors):
    nonlocal x
    t_next, stepped = float(pipe.scheduler.sigmas[step + 1]), tensors["latents"]
    if sde:
      estimate = x - t * (x - stepped) / (t - t_next)
      stepped = t_next * torch.tensor(philox_noise(SEED + step + 1, x.shape[1])) + (1 - t_next) * estimate
    x = torch.where(kept, t_next * noise + (1 - t_next) * clean, stepped) if step < injected else stepped
    return {"latents": x}

  usual = {"prompt": CAPTION, "lyrics": "[Instrumental]", "vocal_language": "unknown", "guidance_scale": 1}
  result = pipe(**usual | arguments, audio_duration=len(given) / 25, latents=x, output_type="latent", callback_on_step_end=after)
  latents = result.audios
  if blend:
    (a, b), weight = region, (~kept).float()
    before, beyond = min(blend, a), min(blend, clean.shape[1] - b)
    weight[0, a - before : a, 0] = torch.linspace(0, 1, before + 2)[1:-1]
    weight[0, b : b + beyond, 0] = torch.linspace(1, 0, beyond + 2)[1:-1]
    latents = weight * latents + (1 - weight) * clean
  return latents[0, : len(given), KEPT_CHANNELS].contiguous().numpy()


def results():
  pipe, networks = pipeline()
  return {name: run(pipe, networks, name, **arguments) for name, (_, arguments) in TASKS.items()}


if __name__ == "__main__":
  save_file(results(), SAMPLE)
