"""Music analysis: beat tracking, downbeats and key estimation. NumPy alone, and cheap enough for every section."""
