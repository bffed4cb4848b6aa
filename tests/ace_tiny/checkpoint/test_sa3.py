"""Stable Audio 3's files: what the configs imply, what is refused, and the text that the model reads."""

import json
import math
import shutil

import msgspec
import numpy as np
import pytest
import safetensors.numpy

from ace_tiny.checkpoint import locate as ace
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.sa3 import published
from ace_tiny.checkpoint.sa3.config import ModelConfig, TextConfig
from ace_tiny.checkpoint.sa3.locate import locate, repository, variant
from ace_tiny.checkpoint.sa3.tensor_shapes import dit_shapes, model_shapes, text_shapes
from ace_tiny.checkpoint.sa3.tokenizer import GemmaTokenizer, prompt_text
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt

MINIATURE = ModelChoice("miniature", "small-music")


@pytest.fixture
def copy(tmp_path):
  return shutil.copytree(locate(MINIATURE).folder, tmp_path / "stable-audio")


def test_the_published_sizes_give_the_published_counts():
  """diffusers counts medium's tensors, Stability small's DiT without its inpainting layers, and Google the encoder."""
  small, medium = (msgspec.convert(published.model_config(name), ModelConfig) for name in ("small-music", "medium"))
  assert (len(model_shapes(medium)), len(dit_shapes(medium.dit))) == (997, 522)
  assert round(sum(math.prod(shape) for name, shape in dit_shapes(small.dit).items() if "local" not in name) / 1e6) == 433
  text = text_shapes(msgspec.convert(published.text_config(), TextConfig).encoder)
  assert round(sum(map(math.prod, text.values())) / 1e6) == 282


def test_the_text_encoders_file_may_hold_its_decoder_too(copy):
  path = copy / published.TEXT_FOLDER / published.WEIGHTS_FILE
  text = locate(MINIATURE).text
  tensors = {f"model.{name}": text.read(name).astype(np.float32) for name in text.shapes}
  safetensors.numpy.save_file(tensors | {"model.decoder.norm.weight": np.ones(3, np.float32)}, path)
  assert np.array_equal(locate(ModelChoice(str(copy))).text.read("encoder.norm.weight"), tensors["model.encoder.norm.weight"])


@pytest.mark.parametrize(
  ("path", "value", "words"),
  [
    ("diffusion.config.timestep_features_logsnr", True, "timestep_features_logsnr is True"),
    ("diffusion.config.depth", 3, "is missing"),
    ("diffusion.diffusion_objective", "v", "diffusion_objective"),
    ("diffusion.sampling_distribution_shift_options", {"type": "flux"}, "flux"),
    ("pretransform.config.decoder.soft_clip", True, "soft_clip"),
    ("pretransform.config.decoder.config.chunk_size", 64, "only 32 is supported"),
  ],
)
def test_a_config_that_would_be_run_wrongly_is_refused(copy, path, value, words):
  config = json.loads((copy / published.CONFIG_FILE).read_bytes())
  *parents, name = path.split(".")
  part = config["model"]
  for parent in parents:
    part = part[parent]
  part[name] = value
  (copy / published.CONFIG_FILE).write_text(json.dumps(config))
  with pytest.raises(BadInput, match=words):
    locate(ModelChoice(str(copy)))


def test_a_wrong_choice_is_told_with_its_cure(tmp_path):
  (tmp_path / "model_index.json").touch()
  wrong = {
    "diffusers' layout": ModelChoice(str(tmp_path), "small-music"),
    "pocket model is an ACE-Step": ModelChoice("pocket", "small-music"),
    "no variant of Stable Audio 3": ModelChoice("miniature", "xl-turbo"),
    "no adapter": ModelChoice("miniature", "medium", adapter="lora"),
  }
  for words, choice in wrong.items():
    with pytest.raises(BadInput, match=words):
      locate(choice)
  with pytest.raises(BadInput, match="needs ACE-Step"):
    ace.locate(MINIATURE)


def test_the_variant_picks_the_repository_unless_another_is_named():
  assert repository(ModelChoice(dit="medium")) == "stabilityai/stable-audio-3-medium"
  assert repository(ModelChoice("StabilityAI/Stable-Audio-3-Small-SFX")) == "stabilityai/stable-audio-3-small-sfx"
  assert repository(ModelChoice("someone/tune", "small-music")) == "someone/tune"


def test_a_folder_goes_by_the_variant_that_it_holds(copy):
  (copy / published.CONFIG_FILE).write_text(json.dumps(published.model_config("medium")))
  assert variant(ModelChoice(str(copy))) == variant(ModelChoice(str(copy), "Medium")) == "medium"
  for other in ("small-music", "medium-base"):
    with pytest.raises(BadInput, match="holds medium, and not"):
      locate(ModelChoice(str(copy), other))


def test_a_long_caption_keeps_its_tempo_and_key_and_is_told_once(caplog):
  tokenizer = GemmaTokenizer(locate(MINIATURE))
  text = prompt_text(Prompt("slow dub. " * 100, bpm=70, keyscale="A minor"))
  assert text.endswith("slow dub, 70 BPM, A minor")
  hints = tokenizer.encode("70 BPM, A minor")
  for _ in range(2):
    ids = tokenizer.encode(text)
    assert len(ids) == 256 and ids[-len(hints) :] == hints
  assert caplog.text.count("too long") == 1
