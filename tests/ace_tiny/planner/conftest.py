import pytest

from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.planner.planner import Planner


@pytest.fixture(scope="session")
def planner():
  choice = ModelChoice("miniature", precision="fp32")
  return Planner(locate_planner(choice), choice)


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
  """Untrained weights never finish a caption or a song of their own accord."""
  monkeypatch.setattr("ace_tiny.planner.generation.CAPTION_TOKENS", 12)
  monkeypatch.setattr("ace_tiny.planner.planner.LYRIC_TOKENS", 12)
  monkeypatch.setattr("ace_tiny.planner.planner.UNDERSTOOD_LYRIC_TOKENS", 12)
