import datetime
import functools
import operator

import numpy as np
import pytest

from ace_tiny.errors import BadInput
from composer.drive.sources.log_files import DriveLog
from tests.composer.drive.roads import assert_events, detected, road

T, V, _, HEADING, LATITUDE, LONGITUDE = road(hz=1)
FORMS = {
  "RMC": "{time},A,{place},{knots:.2f},{course:.1f},{date},,,A",
  "GGA": "{time},{place},1,09,0.9,510.0,M,47.0,M,,",
  "GLL": "{place},{time},A,A",
  "GNS": "{time},{place},ANN,09,0.9,510.0,47.0,,",
  "VTG": "{course:.1f},T,,M,,N,{kmh:.2f},K,A",
  "GSV": "1,1,01,07,79,048,42",
}
BEFORE_MIDNIGHT = datetime.datetime(2024, 12, 31, 23, 59, 27)


def sentence(body):
  return f"${body}*{functools.reduce(operator.xor, body.encode()):02X}"


def minutes(degrees, width, sides):
  return f"{int(abs(degrees)):0{width}}{abs(degrees) % 1 * 60:08.5f},{sides[int(degrees < 0)]}"


def logged(*names, start=BEFORE_MIDNIGHT, south=False):
  """The errand crosses the 180th meridian, and here midnight too."""
  lines = []
  for t, v, course, north, east in zip(T.tolist(), V, HEADING, LATITUDE - 96 * south, LONGITUDE, strict=True):
    now, place = start + datetime.timedelta(seconds=t), f"{minutes(north, 2, 'NS')},{minutes(east, 3, 'EW')}"
    fields = dict(time=f"{now:%H%M%S}.00", date=f"{now:%d%m%y}", place=place, knots=v * 3600 / 1852, kmh=3.6 * v, course=course)
    lines += [sentence(f"{name},{FORMS[name[2:]].format(**fields)}") for name in names]
  return lines


@pytest.fixture
def save(tmp_path):
  def write(lines, encoding="latin-1"):
    (tmp_path / "gps.log").write_text("\r\n".join(lines), encoding)
    return tmp_path / "gps.log"

  return write


@pytest.mark.parametrize("names", ["GPGGA GPRMC", "GPGSV GNRMC GLRMC GNVTG", "BDGGA BDVTG", "GNGGA", "IIGLL", "GNGNS"])
def test_any_talker_and_sentence_through_midnight(save, names, caplog):
  path = save(logged(*names.split(), south="BD" in names))
  assert_events(detected(path))
  assert DriveLog(path).recording.duration_s == T[-1] and not caplog.records
  if "RMC" in names or "VTG" in names:
    assert [reading.speed_mps for reading in DriveLog(path).readings()] == pytest.approx(V, abs=0.01)


@pytest.mark.parametrize(
  ("spell", "encoding"),
  [
    (lambda line: line[:-3], "ascii"),
    (lambda line: line[:-2] + line[-2:].lower(), "utf-16"),
    (lambda line: f"NMEA,{line},1735689567000", "ascii"),
    (lambda line: "\xb5b\x01\x07\x00\x00\x81$\xff" + line, "latin-1"),
    (lambda line: '{"class":"WATCH"}\n' + line, "ascii"),
  ],
  ids=["no checksums", "UTF-16", "a phone's stamps", "binary messages", "gpspipe"],
)
def test_sentences_as_loggers_keep_them(save, spell, encoding):
  assert_events(detected(save(map(spell, logged("GPRMC")), encoding)))


def test_damaged_and_void_sentences_are_no_readings(save, caplog):
  lines = logged("GPRMC")
  lines[10] = lines[10].replace(",N,", ",S,")
  lines[14] = lines[14][: lines[14].index(",N,") + 8]
  lines[18] = sentence(lines[18][1:-3].replace(",A,", ",V,"))
  cold = ["GPRMC,000012.00,V,,,,,0.0,0.0,060180,,,N", "GPGGA,000012.00,0100.0,N,00100.0,E,0,00,,,M,,M,,", "GPVTG,,T,,M,0,N,0,K,N"]
  drive = DriveLog(save([*map(sentence, cold), *lines]))
  assert [reading.t for reading in drive.readings()] == np.delete(T, [10, 14, 18]).tolist()
  assert "Skipped 2 of" in caplog.text


def test_a_trip_some_days_later_is_a_trip_of_its_own(save):
  later = datetime.timedelta(days=3, hours=-5)
  path = save(logged("GPGGA", "GPRMC") + logged("GPGGA", "GPRMC", start=BEFORE_MIDNIGHT + later))
  assert [event.t for event in detected(path, "stop")] == pytest.approx([71, 71 + later.total_seconds()], abs=1.5)


def test_a_log_without_a_fix_says_so(save):
  with pytest.raises(BadInput, match="with a fix"):
    DriveLog(save([sentence("GPRMC,000012.00,V,,,,,,,060180,,,N"), *logged("GPGSV")]))


def test_a_table_with_sentences_in_a_cell_is_a_table(save):
  rows = [f'{t},{v},{course},"{raw}"' for t, v, course, raw in zip(T, V, HEADING, logged("GPGSV"), strict=True)]
  assert_events(detected(save(["time,speed_mps,course,raw", *rows])))


@pytest.mark.parametrize("header", ["time,sentence", "# Fix,Provider,Latitude,Longitude,Speed,UnixTimeMillis"])
def test_a_header_that_is_not_of_a_drive_leaves_the_sentences_to_be_read(save, header):
  assert_events(detected(save([header, *(f"1735689567,{line}" for line in logged("GPRMC"))])))
