"""`python -m ace_tiny` runs the command line."""

from ace_tiny.cli.main import main

main()
