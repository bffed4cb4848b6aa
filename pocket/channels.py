"""What each of the 64 latent channels means: the loudness of one note on one instrument, a drum hit, or a clock.

A partial at a multiple of the frame rate has the same phase in every frame, so a latent need only hold its loudness. A pitch
is therefore named by its multiple of 25 Hz. These multiples are D major and D minor in just intonation, with A at 450 Hz.
"""

from ace_tiny.units import LATENT_CHANNELS

BASS_PITCHES = (3, 4, 5, 6, 9)
CHORD_PITCHES = (12, 14, 15, 16, 18, 19, 20, 21, 27, 45)
LEAD_PITCHES = (24, 27, 28, 30, 32, 36, 38, 40, 42, 45, 48)
PITCHES = {"bass": BASS_PITCHES, "keys": CHORD_PITCHES, "strings": CHORD_PITCHES, "flute": LEAD_PITCHES, "synth": LEAD_PITCHES}
DRUM_OFFSETS = {"kick": 2, "snare": 2, "hat": 2, "tom": 1}  # With two, a hit can start on a frame or half a frame later.

# A clock is two channels: the cosine and the sine of the position in a cycle of so many beats. They tell the DiT where it is
# in the beat, the bar and the phrase. The slow ones are the strongest, so that the sampler settles them first.
CLOCK_AMPLITUDES = {16: 4.0, 8: 3.0, 4: 3.0, 2: 2.0, 1: 2.0}
FULL_LEVEL = 5.0  # the latent of a note at its loudest

NAMES = [
  *((instrument, pitch) for instrument, pitches in PITCHES.items() for pitch in pitches),
  *((drum, offset) for drum, offsets in DRUM_OFFSETS.items() for offset in range(offsets)),
  *((part, beats) for beats in CLOCK_AMPLITUDES for part in ("cosine", "sine")),
]
CHANNEL = {name: index for index, name in enumerate(NAMES)}
CLOCKS = slice(LATENT_CHANNELS - 2 * len(CLOCK_AMPLITUDES), LATENT_CHANNELS)
