from ace_tiny.audio.conform import (
  timbre_excerpt as timbre_excerpt,
)
