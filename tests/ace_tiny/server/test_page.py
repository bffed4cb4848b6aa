import io
import json
import re

import numpy as np
import soundfile
from playwright.sync_api import expect

from tests.ace_tiny.server.rig import serving, wav
from tests.browser import assert_legible, confirm, double_tap, open_page
from tests.composer.rig import until
from tests.material import ROOT

MARKUP = "<img src=x onerror=alert(1)> dark techno & <b>rain</b>"
RATE = 48_000
CANCELLED = {"status": "cancelled"}
UPLOAD = {"name": "mine.wav", "mimeType": "audio/wav", "buffer": wav(np.sin(np.arange(8000) / 9) / 4, 8000)}
# The sample has a record for each store. JSON cannot hold a take's sound and its peaks, so they are added here.
STORE_VERSION_1 = """async ([records, sound]) => {
  records.takes.blob = new Blob([new Uint8Array(sound)], { type: "audio/wav" });
  records.takes.peaks = new Float32Array(1200).fill(1);
  const opening = indexedDB.open("ace-tiny-studio", 1);
  opening.onupgradeneeded = () => {
    for (const [name, record] of Object.entries(records)) opening.result.createObjectStore(name, { keyPath: "id" }).put(record);
  };
  await new Promise((onsuccess, onerror) => Object.assign(opening, { onsuccess, onerror }));
}"""


def download(page, link):
  with page.expect_download() as started:
    link.click()
  return started.value


def test_a_take_is_made_repainted_and_downloaded(server, browser):
  with open_page(server.url, browser) as page:
    takes = page.locator(".take")
    expect(page.locator("#link")).to_have_text("Ready")
    expect(page.locator("#untrained")).to_be_visible()
    assert_legible(page, "studio-empty")
    page.get_by_label("Seconds").fill("2")
    page.get_by_label("Seed").fill("5")
    page.get_by_label("Caption").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    expect(takes.locator("h3")).to_have_text([MARKUP])
    assert not page.locator("main img").count()
    takes.get_by_role("button", name="Play").click()
    expect(takes.get_by_role("slider")).not_to_have_attribute("aria-valuenow", "0")
    saved = download(page, takes.get_by_role("link", name="Download", exact=True))
    first = soundfile.read(saved.path())[0]
    assert (saved.suggested_filename, first.shape) == ("img-src-x-onerror-alert-1-dark-techno-b-rain-b-5.wav", (2 * RATE, 2))

    takes.get_by_role("button", name="Repaint").click()
    expect(page.get_by_label("Repaint from")).to_have_value("0.67")
    box = page.locator("#source canvas").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.8, box["y"] + 30)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 30, steps=3)
    page.mouse.up()
    page.get_by_label("Caption").fill("Warm synthwave, night drive, analog bass")
    page.get_by_role("button", name="Repaint the region").click()
    expect(takes).to_have_count(2)
    second = soundfile.read(download(page, takes.first.get_by_role("link", name="Download", exact=True)).path())[0]
    changed_s = np.flatnonzero((first != second).any(axis=1))[[0, -1]] / RATE
    assert np.abs(changed_s - [0.8, 1.6]).max() < 0.03  # the region, and its crossfades of 25 ms
    takes.first.get_by_text("Request", exact=True).click()
    request = json.loads(download(page, takes.first.get_by_text("Download as JSON")).path().read_bytes())
    assert (request["task_type"], request["repainting_start"], request["repainting_end"]) == ("repaint", 0.8, 1.6)

    page.get_by_label("Repaint to").fill("0.5")
    page.keyboard.press("Enter")
    expect(page.locator(".job.failed")).to_contain_text("is empty")
    expect(page.locator(".job.failed")).to_contain_text("“Repaint to (s)”")
    assert_legible(page, "studio-repaint")
    page.get_by_role("button", name="Dismiss").click()
    page.locator("#upload").set_input_files({"name": "notes.wav", "mimeType": "audio/wav", "buffer": b"no audio"})
    expect(page.locator("#toast")).to_contain_text("Cannot read notes.wav")
    page.locator("#upload").set_input_files({"name": "mine.wav", "mimeType": "audio/wav", "buffer": saved.path().read_bytes()})
    expect(page.locator("#source-name")).to_have_text("mine.wav")

    with server.frozen():
      with page.expect_response("**/job?*") as poll:
        page.get_by_role("button", name="Repaint the region").click()
      page.reload()
      expect(takes).to_have_count(2)
      with page.expect_response("**/job?*cancel=1"):
        page.get_by_role("button", name="Cancel").click()
    assert server.ask(poll.value.url.removeprefix(server.url))[1] == CANCELLED
    confirm(takes.last.get_by_role("button", name="Delete"))
    expect(takes).to_have_count(1)

    takes.get_by_role("button", name="Reuse").click()
    expect(page.locator("#source-name")).to_have_text(MARKUP)
    assert [page.get_by_label(f"Repaint {edge}").input_value() for edge in ("from", "to")] == ["0.8", "1.6"]
    page.get_by_text("Create", exact=True).click()
    page.get_by_label("Let the planner").check()
    page.get_by_text("Tempo, key").click()
    page.get_by_label("Lyrics").fill("la la")
    page.get_by_label("Key", exact=True).fill("A minor")
    page.get_by_label("Format").select_option("mp3")
    page.get_by_role("button", name="Make a take").click()
    expect(takes).to_have_count(2)
    planned = json.loads(takes.first.locator("pre").text_content())
    assert (planned["keyscale"], planned["audio_codes"].count(","), "bpm" in planned) == ("A minor", 9, True)

    page.get_by_label("Format").select_option("wav16")
    page.reload()
    takes.first.get_by_role("button", name="Reuse").click()
    expect(page.get_by_label("Keep the take's plan")).to_be_checked()
    page.get_by_role("button", name="Make a take").click()
    expect(takes).to_have_count(3)
    again, before = (download(page, takes.nth(n).get_by_role("link", name="Download", exact=True)) for n in (0, 1))
    assert again.suggested_filename.endswith(".mp3") and again.path().read_bytes() == before.path().read_bytes()


def test_what_version_1_kept_in_the_browser_still_opens(server, browser):
  records, sound = json.loads((ROOT / "tests" / "samples" / "studio-v1.json").read_bytes()), io.BytesIO()
  soundfile.write(sound, np.linspace(-1, 1, 8000), 8000, format="WAV")
  with open_page(f"{server.url}/health", browser) as page:  # The same origin, with no script that makes the database first.
    page.evaluate(STORE_VERSION_1, [records, list(sound.getvalue())])
    page.goto(server.url)
    take = page.locator(".take")
    expect(take.locator("h3")).to_have_text(["chanson d'été"])
    saved = download(page, take.get_by_role("link", name="Download", exact=True))
    assert (saved.suggested_filename, saved.path().read_bytes()) == ("chanson-d-été-7.wav", sound.getvalue())
    assert take.locator("pre").text_content() == records["takes"]["text"]
    expect(page.locator(".job.failed h3")).to_have_text(["slow jazz trio"])  # It was taken up, and this server never had it.


def make(page, caption="a bell"):
  page.get_by_label("Caption").fill(caption)
  page.get_by_label("Seconds").fill("1")
  page.get_by_role("button", name="Make a take").click()


def test_typed_words_outlast_a_reload_repaint_and_reuse_and_a_deletion_is_undone(server, browser):
  with open_page(server.url, browser) as page:
    take, lyrics = page.locator(".take"), page.get_by_label("Lyrics")
    make(page)
    expect(take).to_have_count(1)
    lyrics.fill("[Verse]\nCafé lights")
    page.get_by_label("Seed").fill("41")
    page.reload()
    assert (lyrics.input_value(), page.get_by_label("Seed").input_value()) == ("[Verse]\nCafé lights", "41")
    take.get_by_role("button", name="Repaint").click()
    expect(page.locator("#source-name")).to_have_text("a bell")
    assert lyrics.input_value() == "[Verse]\nCafé lights"
    lyrics.fill("along the road")
    take.get_by_role("button", name="Reuse").click()
    expect(lyrics).to_have_value("")
    page.reload()
    page.locator("#aside li", has_text="along the road").get_by_role("button", name="Bring it back").click()
    expect(lyrics).to_have_value("along the road")
    expect(page.locator("#source-name")).to_be_visible()

    take.locator(".remove").dblclick()
    assert take.count() == 1
    page.reload()
    double_tap(take.locator(".remove"))
    assert take.count() == 1
    page.reload()
    confirm(take.locator(".remove"))
    assert take.count() == 0
    assert_legible(page, "studio-deleted")
    page.reload()
    page.get_by_role("button", name="Undo").click()
    page.reload()
    expect(take).to_have_count(1)

    page.clock.install()
    confirm(take.locator(".remove"))
    page.clock.fast_forward("10:01")
    page.wait_for_function("() => !Object.keys(localStorage).some((key) => key.includes('deleted'))")
    assert page.evaluate("import('./tab/store.js').then((store) => store.recall('takes'))") == []


def test_a_bad_value_is_unfolded_and_named_by_its_label(server, browser):
  with open_page(server.url, browser) as page:
    fold, tempo = page.get_by_text("Tempo, key"), page.get_by_label("Tempo")
    fold.click()
    tempo.fill("20")
    fold.click()
    make(page)
    assert tempo.is_visible() and page.locator("#problem").inner_text() == "“Tempo” must be a whole number from 30 to 300."
    assert_legible(page, "studio-problem")
    tempo.fill("")
    page.get_by_label("Key", exact=True).fill("banana")
    fold.click()
    make(page)
    expect(page.locator(".job.failed .stage")).to_contain_text("is not a key")
    assert page.get_by_label("Key", exact=True).is_visible()
    page.get_by_role("button", name="Dismiss").click()
    page.get_by_label("Key", exact=True).fill("")
    fold.click()
    page.get_by_text("Stems", exact=True).click()
    page.locator("#upload").set_input_files(UPLOAD)
    expect(page.locator("#source-name")).to_have_text("mine.wav")
    page.get_by_label("Action").select_option("Add")
    page.get_by_role("button", name="Make the stem").click()
    expect(page.locator(".job.failed .stage")).to_have_text(re.compile("The task “Add” needs .* Use “Model” base."))
    assert page.get_by_label("Model").is_visible()


def test_a_double_click_makes_one_job_whose_take_outlasts_a_break_in_the_network(server, browser):
  with open_page(server.url, browser) as page:
    page.get_by_label("Caption").fill("a bell")
    page.get_by_label("Seconds").fill("1")
    page.route("**/job?*file=*", lambda route: route.abort())
    with page.expect_event("requestfailed"):
      double_tap(page.get_by_role("button", name="Make a take"))
      assert page.locator(".job").count() == 1
    page.unroute("**/job?*file=*")
    expect(page.locator(".take, .job.failed")).to_have_class(["take"])

    with server.frozen():
      with page.expect_response("**/job?*") as poll:
        page.get_by_role("button", name="Make a take").dblclick()
      assert page.locator(".job").count() == 1
      page.route("**/job?*cancel=1", lambda route: route.abort())
      with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Cancel").click()
      assert "Not cancelled yet" in page.locator("#jobs").inner_text()
      page.reload()
      page.unroute("**/job?*cancel=1")
      until(lambda: page.locator(".take").count() and server.ask(poll.value.url.removeprefix(server.url))[1] == CANCELLED)
      expect(page.locator(".job")).to_have_count(0)


def test_a_job_outlasts_a_reload_during_its_upload_and_a_restart_of_the_server(browser, tmp_path):
  with serving(tmp_path) as first, open_page(first.url, browser) as page:
    page.get_by_label("Caption").fill("a bell")
    page.get_by_text("Cover", exact=True).click()
    page.locator("#upload").set_input_files(UPLOAD)
    expect(page.locator("#source-name")).to_have_text("mine.wav")
    page.route("**/synth*", lambda route: None, times=1)
    with page.expect_request("**/synth*"):
      page.get_by_role("button", name="Make a cover").click()
    with page.expect_response("**/synth*"):
      page.reload()
    [model] = until(first.process.children)
    model.suspend()
    first.process.kill()
    model.kill()
    first.process.wait()
    with serving(tmp_path, "--port", first.url.split(":")[2].strip("/")) as second:
      until(lambda: page.locator(".job").count() == 1 and "is queued" in second.log.read_text())
      assert [path.read_bytes() for path in second.scratch.rglob("audio")] == [UPLOAD["buffer"]]
      assert not page.locator(".job.failed").count()
