import pytest

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine.engine import Engine


@pytest.fixture(scope="module")
def engine():
  choice = ModelChoice("miniature", precision="fp32", kernels="tuned")
  return Engine(locate(choice), choice)
