"""From songs to an adapter in the Studio, in a browser. The run is real, and of test_train.py's shape, to share its kernels."""

import shutil

import numpy as np
from playwright.sync_api import expect

from ace_tiny.training.run_folder import RunFolder
from tests.ace_tiny.server.rig import wav
from tests.browser import assert_legible, open_page
from tests.composer.rig import until

MARKUP = "<img src=x onerror=alert(1)> a tone"
NAME = "R&B #1 {été} 100%"
OPTIONS = {"Steps": 2, "Rank": 4, "Crop": 1, "Batch": 2, "Preview (s)": 1, "Learning rate": 0.003}


def upload(name, content):
  return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def test_songs_become_an_adapter_while_the_page_is_closed(server, browser, request):
  home = server.library.parent
  request.addfinalizer(lambda: shutil.rmtree(home / "adapters" / f"{NAME} v1-2", ignore_errors=True))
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

  until(lambda: server.ask("training")[1]["runs"][0]["task"]["state"] in ("finished", "failed"))
  folder = RunFolder(home / "training" / "runs" / f"{NAME} v1")
  assert (folder.path / "adapter_model.safetensors").exists(), server.log.read_text()

  with open_page(f"{server.url}#training", browser) as page:
    page.locator("#runs button").press("Enter")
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

    page.locator("#runs button").click()
    page.get_by_role("button", name="Use step 2 in the Studio").click()
    expect(page.locator("#order [name=adapter]")).to_have_value(f"{NAME} v1-2")
    expect(page.locator("#order [name=caption]")).to_have_value(MARKUP)
    assert f"{NAME} v1-2" in server.ask("props")[1]["adapters"]
