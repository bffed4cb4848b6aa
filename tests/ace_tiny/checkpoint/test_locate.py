"""Resolving the names of models and variants, without the hub."""

import pytest

from ace_tiny.checkpoint import locate as locating
from ace_tiny.checkpoint.hub import HubNetwork
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
  monkeypatch.setattr(HubNetwork, "fetch", lambda network: pytest.fail(f"{network.repo} was taken for a hub id"))


@pytest.mark.parametrize("dit", ["xl-turbo", "XL-Turbo", "acestep-v15-xl-turbo", "acestep-v15-xl-turbo-Q8_0.gguf"])
def test_a_variant_has_a_short_and_a_full_name(folder, dit):
  assert locate(ModelChoice(f"{folder}/", dit)).dit.folder == folder / "acestep-v15-xl-turbo"


def test_a_fine_tune_may_have_any_name(folder, monkeypatch):
  (folder / "acestep-v15-turbo").rename(folder / "My Tune")
  monkeypatch.setenv("HOME", str(folder.parent))
  assert locate(ModelChoice("~/checkpoints", "My Tune")).dit.folder == folder / "My Tune"


@pytest.mark.parametrize(
  ("model", "dit", "message"),
  [
    ("checkpoints", "trubo", "Choose from: turbo, xl-turbo"),
    ("seeded", "../x", "Choose from: turbo, xl-turbo"),
    ("ACE-Step/Ace-Step1.5", "trubo", "Choose from: turbo, turbo-shift1"),
    ("checkpoints/acestep-v15-turbo", "turbo", "the folder above it"),
    ("checkpoints/vae", "turbo", "not a checkpoint"),
    ("checkpoints/vae/config.json", "turbo", "is a file"),
    *[
      (typo, "turbo", "no such folder")
      for typo in ("checkpoint", "checkpoints/x", "./a/b", "/a/b", "~a/b", "a/b/c", "", "x" * 999)
    ],
  ],
)
def test_a_wrong_choice_is_refused_without_the_hub(folder, monkeypatch, model, dit, message):
  monkeypatch.chdir(folder.parent)
  with pytest.raises(BadInput, match=message):
    locate(ModelChoice(model, dit))


def test_untrained_weights_are_told_once(caplog):
  locating.warn_untrained.cache_clear()
  for _ in range(2):
    locate(ModelChoice("Miniature"))
  assert caplog.text.count("untrained") == 1
