"""How ACE-Step cuts up time. The other back ends borrow it."""

from msgspec.structs import replace

from ace_tiny.units import FRAME_SAMPLES, LATENT_CHANNELS
from composer.protocol.worker import Geometry

BLEND_FRAMES = 12  # A continuation rewrites this many kept frames,
DECODER_REACH_FRAMES = 12  # and a latent is heard up to this far away (9, with some to spare).
GEOMETRY = Geometry(
  frame_samples=FRAME_SAMPLES,
  state_width=LATENT_CHANNELS,
  window_frames=(700, 950, 1200),
  opening_frames=950,
  prefix_frames=300,
  loose_prefix_frames=200,  # From a prefix of 4 s, the model has been heard to leave a hole of 9 s.
  lag_frames=BLEND_FRAMES + DECODER_REACH_FRAMES,
  guard_frames=200,  # The model closes most windows with a fade and a rest, of 2 to 6 s together.
  final_guard_frames=75,
)


def unguarded(geometry: Geometry) -> Geometry:
  """The same sections, from a back end whose windows have no ending."""
  guard_frames = geometry.guard_frames
  return replace(
    geometry,
    window_frames=tuple(frames - guard_frames for frames in geometry.window_frames),
    opening_frames=geometry.opening_frames - guard_frames,
    guard_frames=0,
    final_guard_frames=0,
  )
