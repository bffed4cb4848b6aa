"""The 5 Hz language model, which fills in a request and writes its audio codes."""
