"""The option for an archive."""

from dataclasses import replace

import click
import msgspec

from ace_tiny.cli.options import OUTPUT_FOLDER
from composer.archive.writer import EventWriter
from composer.daemon.session import SessionSetup

archive_option = click.option("--archive", type=OUTPUT_FOLDER, help="Keep the sound, the latents and a log in this folder.")


def archived(setup: SessionSetup, journal: EventWriter) -> SessionSetup:
  destination = msgspec.structs.replace(setup.destination, archive=journal.place)
  return replace(setup, destination=destination, listeners=(*setup.listeners, journal), archive_error=lambda: journal.error)
