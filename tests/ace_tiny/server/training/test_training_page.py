"""From songs to a run that starts and stops, and from a finished run to the Studio. test_train.py takes a run to its end."""

import json
import shutil
from urllib.parse import quote

import numpy as np
import soundfile
from playwright.sync_api import expect

from ace_tiny.server.training.runs import Run
from ace_tiny.training.run_folder import RunFolder
from tests.ace_tiny.server.rig import wav
from tests.browser import assert_legible, open_page
from tests.material import ROOT

MARKUP = "<img src=x onerror=alert(1)> a tone"
NAME = "R&B #1 {été} 100%"
OPTIONS = {"Rank": 4, "Learning rate": 0.003}


def upload(name, content):
  return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def finished_run(path):
  """The sample run, with a checkpoint for the base model and with previews."""
  folder = RunFolder(shutil.copytree(ROOT / "tests" / "samples" / "training-v2", path))
  (path / "run.json").write_text(json.dumps(json.loads((path / "run.json").read_bytes()) | {"preview_caption": MARKUP}))
  shutil.copytree(folder.checkpoint(2), folder.checkpoint(0))
  folder.preview(0).parent.mkdir()
  for step in (0, 2):
    soundfile.write(folder.preview(step), np.sin(np.arange(8000) / (step + 3)) / 4, 8000)
  return folder


def test_a_run_goes_on_while_the_page_is_closed_and_a_checkpoint_reaches_the_studio(server, browser, request):
  home = server.library.parent
  request.addfinalizer(lambda: shutil.rmtree(home / "adapters" / f"{NAME} v0-2", ignore_errors=True))
  tones = [upload(f"{hz} & co.wav", wav(np.sin(2 * np.pi * hz * np.arange(52_920) / 44_100) / 2, 44_100)) for hz in (110, 880)]

  with open_page(server.url, browser) as page:
    page.get_by_role("tab", name="Studio").press("ArrowRight")
    page.get_by_label("Name of the set").fill(NAME)
    page.locator("#song-files").set_input_files([upload("110 & co.txt", MARKUP.encode()), *tones, upload("cut.mp3", b"no")])
    songs, form = page.locator(".song"), page.locator("#new-run")
    expect(songs.first.get_by_label("Caption")).to_have_value(MARKUP)
    expect(page.locator("#set-notes")).to_contain_text("Cannot read cut.mp3")
    expect(page.locator("#set-work")).to_be_hidden()
    songs.first.get_by_label("Caption").press("Enter")
    for text in ("high", "120", "soon"):
      page.keyboard.type(text)
      page.keyboard.press("Tab")
    expect(songs.last.get_by_role("alert")).to_contain_text("is not a key")
    assert_legible(page, "training-songs")

    form.locator("summary").click()
    for label, value in OPTIONS.items():
      form.get_by_label(label).fill(str(value))
    page.keyboard.press("Enter")
    expect(songs.last.get_by_label("Key")).to_be_focused()
    songs.last.get_by_label("Key").fill("am")
    form.get_by_role("button", name="Start training").click()
    expect(page.locator("#run-name")).to_have_text(f"{NAME} v1")

  begun = Run(home / "training" / "runs" / f"{NAME} v1")
  assert server.ask("training")[1]["runs"][0]["task"]["state"] in ("queued", "running"), server.log.read_text()
  assert begun.request().options == {"steps": 1000, "rank": 4, "learning_rate": 0.003, "mlp": False}
  server.ask(f"training/runs/{quote(begun.path.name)}/stop", b"")  # at once, since each moment of it costs
  folder = finished_run(begun.path.with_name(f"{NAME} v0"))

  with open_page(f"{server.url}#training", browser) as page:
    page.locator("#runs button", has_text="v1").click()
    expect(page.locator("#run-state")).to_have_text("Stopped")
    with page.expect_request("**/resume") as resumed:
      page.route("**/resume", lambda route: route.fulfill(json={}))
      page.locator("#resume-run").click()
    assert resumed.value.url.endswith("%20v1/resume")

    page.locator("#runs button", has_text="v0").press("Enter")
    expect(page.locator("#run-state")).to_have_text("Finished")
    expect(page.locator("#heard-caption")).to_contain_text(MARKUP)
    expect(page.locator("#checkpoints label").first).to_contain_text(f"{folder.fixed_losses()[2]:.4f}")
    page.locator("#graph").press("Home")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#reading")).to_have_text(f"Step 1: {folder.steps()[0].loss:.4g}")
    with page.expect_response(lambda response: "/checkpoints/0/preview" in response.url and response.ok):
      page.get_by_role("button", name="Switch A/B").click()
    assert_legible(page, "training-run")
    assert not page.locator("main img").count()

    page.locator("#sets button").click()
    expect(page.locator(".song [data-tag=keyscale]").last).to_have_value("A minor")
    page.locator(".song").last.get_by_role("button", name="Remove").click()
    expect(page.locator(".song")).to_have_count(1)
    page.get_by_role("button", name="Undo").press("Enter")
    expect(page.locator(".song [data-tag=bpm]").last).to_have_value("120")

    page.locator("#runs button", has_text="v0").click()
    page.get_by_role("button", name="Use step 2 in the Studio").click()
    expect(page.locator("#order [name=adapter]")).to_have_value(f"{NAME} v0-2")
    expect(page.locator("#order [name=caption]")).to_have_value(MARKUP)
    assert f"{NAME} v0-2" in server.ask("props")[1]["adapters"]
