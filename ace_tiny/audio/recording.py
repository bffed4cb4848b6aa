from ace_tiny.audio.files import (
  RecordingWriter as RecordingWriter,
)
