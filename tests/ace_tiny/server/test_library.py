"""The library through its routes, and the live piece that goes on from one of its takes."""

import errno
import json
import os
import shutil
import urllib.parse
from dataclasses import replace

import numpy as np
import pytest

from ace_tiny.errors import Failure
from ace_tiny.server.library import Library, TakeNotes
from composer.cli.play import play
from tests.ace_tiny.server.rig import BELL, TONE, form, serving, wav
from tests.composer.rig import is_gone, until
from tests.material import MINIATURE, ROOT

SAMPLE = ROOT / "tests" / "samples" / "library-v1"
A, B, C, D = (letter * 16 for letter in "abcd")
LONG_AGO = "2020-01-01T00:00:00Z"
TOKEN = "a-token-for-the-tests"


def listed(server, **query):
  return [take["id"] for take in server.ask(f"library?{urllib.parse.urlencode(query)}")[1]["takes"]]


def change(server, id, **fields):
  return server.ask(f"library/{id}", fields, method="PATCH")


def test_version_1_opens_and_what_cannot_be_read_is_named_and_left_alone(studio):
  shutil.copytree(SAMPLE, studio.library)
  extension, upload = studio.ask("library")[1]["takes"]
  assert (upload["title"], upload["request"], upload["seconds"], upload["children"]) == ("démo.wav", None, 0.2, 1)
  assert (extension["title"], extension["favourite"], extension["extend"]) == ("Été", True, 0.2)
  assert (extension["parent_title"], extension["source"], extension["reference"]) == ("démo.wav", upload["id"], upload["id"])
  assert (json.loads(extension["request"])["seed"], extension["made_at"]) == (7, "2026-12-31T03:00:00Z")
  for name in ("audio.wav", "request.json", "lyrics.lrc", "latents.vae"):
    assert studio.open(f"library/{extension['id']}/{name}").read() == (SAMPLE / extension["id"] / name).read_bytes()

  record = json.loads((SAMPLE / upload["id"] / "take.json").read_bytes()) | {"deleted_at": LONG_AGO}
  bad = {A: json.dumps(record | {"version": 2}), B: json.dumps(record)[:99], C: json.dumps(record | {"audio": "../../log"})}
  for id, text in bad.items():
    (shutil.copytree(SAMPLE / upload["id"], studio.library / id) / "take.json").write_text(text)
    assert [change(studio, id, name="x")[0], studio.ask(f"library/{id}", method="DELETE")[0]] == [404, 404]
  assert change(studio, extension["id"], deleted=True)[0] == 200  # which clears out the trash
  listing = studio.ask("library")[1]
  assert (listing["total"], len(listing["unreadable"]), "Upgrade ace-tiny" in min(listing["unreadable"])) == (1, 3, True)
  assert {id: (studio.library / id / "take.json").read_text() for id in bad} == bad


def test_a_full_disk_leaves_no_half_of_a_take_or_of_a_change(tmp_path, monkeypatch):
  def full(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")

  (audio := tmp_path / "tone").write_bytes(TONE)
  library = Library(tmp_path / "library")
  library.add(A, TakeNotes(name="first"), audio, ".wav", {})
  before = {path: path.is_file() and path.read_bytes() for path in library.folder.rglob("[!.]*")}
  monkeypatch.setattr(os, "fsync", full)
  for write in (lambda: library.add(B, TakeNotes(), audio, ".wav", {}), lambda: library.change(A, name="second")):
    with pytest.raises(Failure, match="No space left"):
      write()
  assert {path: path.is_file() and path.read_bytes() for path in library.folder.rglob("*") if path.name != ".lock"} == before


def test_search_views_and_lineage(studio):
  studio.add(A, {"caption": "Chanson d'ÉTÉ", "bpm": 96}, made_at="2026-01-01T00:00:00Z")
  studio.add(B, {"caption": "techno", "lyrics": "un été"}, parent=A, made_at="2026-01-02T00:00:00Z")
  studio.add(C, name="Straße.wav", parent=A, made_at="2026-01-03T00:00:00Z")
  studio.add(D, {"caption": "dub"}, parent=B, made_at="2026-01-04T00:00:00Z")
  assert change(studio, D, name=" Night \n drive ", favourite=True)[1]["title"] == "Night drive"
  assert [listed(studio), listed(studio, offset=1, limit=2)] == [[D, C, B, A], [C, B]]
  found = {"ete": [B, A], "96 été": [A], "STRASSE": [C], "dub night": [D], ".*": []}
  assert {query: listed(studio, q=query) for query in found} == found
  assert [listed(studio, view=view) for view in ("favourites", "uploads", "trash")] == [[D], [C], []]
  family = studio.ask(f"library?family={D}")[1]["takes"]
  assert [(take["id"], take["depth"]) for take in family] == [(A, 0), (B, 1), (D, 2), (C, 1)]

  studio.add("e" * 16, parent="f" * 16)
  studio.add("f" * 16, parent="e" * 16)
  assert sorted(listed(studio, family="e" * 16)) == ["e" * 16, "f" * 16]


def test_nothing_is_overwritten_and_only_the_trash_is_erased(studio):
  first = studio.add(A, {"caption": "one"})
  assert studio.add(A, {"caption": "one"}, name="again") == first
  others = [studio.add(A, {"caption": "two"})["id"], studio.add(A, {"caption": "three"})["id"]]
  assert len({A, *others}) == 3 and studio.ask(f"library/{A}")[1] == first

  assert studio.ask(f"library/{A}", method="DELETE")[0] == 400
  studio.add(B, deleted_at=LONG_AGO)
  studio.add(C, deleted_at=LONG_AGO, reference=(timbre := studio.add("e" * 16, deleted_at=LONG_AGO)["id"]))
  studio.add(D, source=C)
  change(studio, A, deleted=True)
  assert listed(studio, view="trash") == [A, timbre, C]  # B's time was up. C is needed to make D again, and its timbre for C.
  assert studio.ask(f"library/{A}", method="DELETE")[0] == 200 and not (studio.library / A).exists()

  upload = studio.add(None)["id"]
  change(studio, upload, deleted=True)
  assert (studio.add(None)["id"], listed(studio, view="trash")) == (upload, [timbre, C])


def test_the_outline_follows_the_sound(studio):
  pcm = np.repeat([0, 0.125, -0.5, 0], 72_000)
  studio.add(A, audio=wav(pcm))
  assert list(Library(studio.library).find(A).record.peaks) == list(np.repeat([0, 64, 255, 0], 300))


def test_bad_input_is_refused_and_changes_nothing(studio):
  studio.add(A, {"caption": "a bell", "adapter": "../private"}, extension="html")
  studio.add(B, audio=wav(np.zeros(8000), 8000))
  refusals = [
    (404, "not the id", "GET", "library/..%2Flog"),
    (404, "no such file", "GET", f"library/{A}/..%2F..%2Flog"),
    (404, "no take", "DELETE", f"library/{C}"),
    (400, "limit", "GET", "library?limit=501"),
    (400, "view", "GET", "library?view=best"),
    (400, "length <= 200", "PATCH", f"library/{A}", {"name": "x" * 201}),
    (400, "unknown field", "PATCH", f"library/{A}", {"audio": "../log"}),
    (400, "not valid", "PATCH", f"library/{A}", b"[" * 50_000),
    (413, "size", "PATCH", f"library/{A}", b" " * 70_000),
    (400, "no sound", "POST", "library", {}),
    (400, "as audio", "POST", "library", *form(audio=b"words")),
    (400, "$.id", "POST", "library", *form(audio=TONE, take={"id": f"{C}/../x"})),
    (400, "$.extension", "POST", "library", *form(audio=TONE, take={"extension": "/../x"})),
    (400, "`request`", "POST", "library", *form(audio=TONE, request=b"\xff")),
    (413, "limit of 601 s", "POST", "library", *form(audio=wav(np.zeros(602_000), 1000))),
    (400, "$.source", "POST", "synth?source=../log", BELL),
    (400, "no take", "POST", f"synth?reference={C}", BELL),
    (400, "Keep one", "POST", f"synth?source={A}", *form(request=BELL, audio=TONE)),
    (400, "no track to keep", "POST", "lm?keep=1", BELL),
    (400, "is a path", "POST", "live", {"take": A}),
    (400, "no `caption`", "POST", "live", {"take": B}),
    (503, "is silent", "POST", "live", {"take": B, "caption": "dub"}),
  ]
  for status, cause, method, *arguments in refusals:
    answer = studio.ask(*arguments, method=method)
    assert answer[0] == status and cause in answer[1]["error"], (arguments[0], answer)
  assert (sorted(listed(studio)), studio.ask("live")[1]) == ([A, B], {"status": "none"})
  assert studio.open(f"library/{A}/audio.html").headers["Content-Type"] == "application/octet-stream"


def test_a_take_that_goes_live_is_looped_until_its_continuation_is_ready(studio):
  take = studio.add("a" * 16, BELL, wav(np.sin(np.arange(32_000) / 9) / 4, 8000))
  try:
    assert studio.ask("live", {"take": take["id"]})[0] == 200
    [arguments] = studio.scratch.rglob("live.json")
    told = play.make_context("play", json.loads(arguments.read_bytes())[1:]).params
  finally:
    studio.ask("live", method="DELETE")
  assert told["fallback"] == told["src_audio"] == studio.library / take["id"] / "audio.wav"


def test_the_routes_and_the_live_piece_are_guarded_and_the_piece_ends_with_the_server(tmp_path):
  bearer = {"Authorization": f"Bearer {TOKEN}"}
  model = shutil.copytree(MINIATURE, tmp_path / "model", ignore=shutil.ignore_patterns("*-lm-*", "*-xl-*"))
  with serving(tmp_path, "--token", TOKEN, model=model) as server:
    assert server.ask("lm", BELL, bearer)[0] == 501  # It has no planner.
    shutil.copytree(SAMPLE, server.library)
    id = server.ask(f"library?token={TOKEN}")[1]["takes"][0]["id"]
    routes = {
      "synth": "POST",
      "logs": "GET",
      "library": "GET POST",
      f"library/{id}": "GET PATCH DELETE",
      f"library/{id}/audio.wav": "GET",
      "live": "GET POST DELETE",
    }
    for route, methods in routes.items():
      for method in methods.split():
        foreign = bearer | {"Origin": "http://other.example"}
        assert [server.ask(route, None, headers, method=method)[0] for headers in ({}, foreign)] == [401, 403]

    status, piece = server.ask("live", {"take": id, "caption": "--out=x"}, bearer)
    assert (status, piece["status"], piece["title"]) == (200, "playing", "Été")
    live = replace(server, url=f"http://127.0.0.1:{piece['port']}/")
    assert [live.ask("now")[0], live.ask("now", None, bearer)[0]] == [401, 200]
    [arguments] = server.scratch.rglob("live.json")
    told = play.make_context("play", json.loads(arguments.read_bytes())[1:]).params
    assert (told["caption"], told["out"], told["lyrics"], told["language"]) == ("--out=x", None, "[Verse]\nla la", "fr")
    assert (told["src_audio"].parent.name, told["ref_audio"].stat().st_size, told["model"]) == (id, 3244, str(model))
    processes = server.process.children(recursive=True)
    assert TOKEN not in " ".join(processes[0].cmdline())
    server.process.kill()
    until(lambda: all(map(is_gone, processes)))
