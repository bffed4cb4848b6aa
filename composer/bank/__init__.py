"""The bank: music that is composed ahead, so that a change of state is heard at once and a slow machine need not loop."""
