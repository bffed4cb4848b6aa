"""The renderer as a daemon's child."""

from ace_tiny.system.child_process import own_spec
from ace_tiny.system.heap import give_back_sections
from composer.protocol.renderer import ToRenderer
from composer.protocol.sockets import Server
from composer.renderer.service import RendererService
from composer.renderer.spec import RendererSpec

if __name__ == "__main__":
  give_back_sections()
  spec = own_spec(RendererSpec)
  with Server(spec.address, ToRenderer) as server:
    RendererService(spec).run(server)
