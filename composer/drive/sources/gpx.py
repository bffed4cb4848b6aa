"""Reads GPX 1.0 and 1.1 as columns. Speed and course are taken where a point has them, as elements or as extensions."""

import contextlib
import logging
import math
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ace_tiny.errors import BadInput
from composer.drive.columns import cells
from composer.drive.columns.headers import Column, ColumnData
from composer.drive.sources.text import open_text

COLUMNS = {
  "time": Column("time", "time"),
  "lat": Column("latitude", "lat", unit="deg"),
  "lon": Column("longitude", "lon", unit="deg"),
  "speed": Column("speed", "speed", unit="m/s"),
  "course": Column("heading", "course", unit="deg"),
}
MAX_DEPTH = 64

log = logging.getLogger(__name__)


def read_gpx(path: Path) -> list[ColumnData]:
  """Returns the columns of the track points. A file that is cut off gives the points before the cut."""
  series = {name: ColumnData(column, stamped=name == "time") for name, column in COLUMNS.items()}
  points: list[list[float]] = []
  parents: list[ElementTree.Element] = []
  with open_text(path) as file:
    try:
      for edge, element in ElementTree.iterparse(file, ("start", "end")):
        if edge == "start":
          parents.append(element)
          if len(parents) > MAX_DEPTH:
            raise BadInput(f"It nests more than {MAX_DEPTH} deep. Name a GPX file.")
        elif parents.pop() is not None and _local_name(element) == "trkpt":
          texts = {_local_name(child): child.text or "" for child in element.iter()} | element.attrib
          points.append([_parse_value(each, texts.get(name, "").strip()) for name, each in series.items()])
          for parent in parents[-1:]:
            parent.clear()
    except ElementTree.ParseError as error:
      if not points or file.read(1) or not any(cut in str(error) for cut in ("no element found", "unclosed token")):
        raise BadInput(f"It is not valid XML: {error}. Export it again.") from error
      log.warning("%s is cut off. Read the %d points before that.", path, len(points))

  values = cells.blank_huge(np.array(points)).reshape(-1, len(series))
  if not np.isfinite(values[:, 0]).any():
    raise BadInput("It has no track points with times that can be read. Export a recorded track, and not a planned route.")
  return [replace(each, values=column) for each, column in zip(series.values(), values.T, strict=True)]


def _local_name(element: ElementTree.Element) -> str:
  return element.tag.rpartition("}")[2].lower()


def _parse_value(series: ColumnData, text: str) -> float:
  if text:
    with contextlib.suppress(ValueError, OverflowError):
      return cells.parse_timestamp(text, "dmy") if series.stamped else cells.parse_number(text, "," if "," in text else ".")
    series.count_unreadable(text)
  return math.nan
