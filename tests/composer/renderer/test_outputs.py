import numpy as np
import soundfile

from ace_tiny.system.child_process import ChildProcess
from composer.music.gesture_sounds import VOICES, synthesise
from composer.protocol.renderer import Advance, Cue, FromRenderer, Splice, Start
from composer.protocol.sockets import Peer
from composer.renderer.spec import Destination, RendererSpec
from tests.ace_tiny.audio.test_limiter import true_peak_db
from tests.composer.rig import RATE, until


def test_a_peak_of_1_6_under_stacked_stingers_stays_below_minus_one_db_in_the_file(runtime, tmp_path):
  destination = Destination(out=str(tmp_path / "out.flac"))
  spec = RendererSpec(address=f"ipc://{runtime}/r", destination=destination, total_samples=RATE, warm_up=None)
  music = (1.6 * np.sin(2 * np.pi * 997 * np.arange(RATE) / RATE))[:, None].repeat(2, axis=1).astype(np.float32)
  cues = [Cue(synthesise(voice)) for voice in 2 * list(VOICES.values())]
  renderer = ChildProcess("composer.renderer", spec)
  try:
    with Peer(spec.address, FromRenderer) as link:
      for message in (Splice(at_sample=0, pcm=music, revision=1, loop_samples=0), Start(), *cues, Advance(RATE)):
        link.send(message)
      until(lambda: any(position.ended for position in link.receive()))
  finally:
    renderer.end(5)
  assert -2 < true_peak_db(soundfile.read(tmp_path / "out.flac")[0]) < -1
