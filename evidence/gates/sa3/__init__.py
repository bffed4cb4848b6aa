"""The gates of Stable Audio 3: cases from the official code, and the checks that run them."""
