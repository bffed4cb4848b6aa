"""Runs the renderer as a daemon's child process."""

from ace_tiny.system.child_process import own_spec
from ace_tiny.system.heap import give_back_sections
from composer.renderer.service import RendererService
from composer.renderer.spec import RendererSpec

if __name__ == "__main__":
  give_back_sections()
  RendererService(own_spec(RendererSpec)).run()
