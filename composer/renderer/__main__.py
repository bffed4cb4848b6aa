"""Runs the renderer as a daemon's child process."""

from ace_tiny.system.child_process import read_spec
from ace_tiny.system.heap import limit_heap_growth
from composer.renderer.service import RendererService
from composer.renderer.spec import RendererSpec

if __name__ == "__main__":
  limit_heap_growth()
  RendererService(read_spec(RendererSpec)).run()
