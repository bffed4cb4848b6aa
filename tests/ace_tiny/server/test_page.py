import contextlib
import io
import json
import re
import shutil
import time
from datetime import datetime

import numpy as np
import soundfile
from playwright.sync_api import expect

from tests.ace_tiny.server.rig import TONE
from tests.browser import assert_legible, confirm, double_tap, open_page
from tests.composer.rig import until
from tests.material import ROOT

SAMPLES = ROOT / "tests" / "samples"
MARKUP = "<img src=x onerror=alert(1)> dark techno & <b>rain</b>"
RATE = 48_000
CANCELLED = {"status": "cancelled"}
UPLOAD = {"name": "mine.wav", "mimeType": "audio/wav", "buffer": TONE}
# Fills version 1 of the browser's store. JSON cannot hold a sound and its peaks, so they are added here.
STORE_VERSION_1 = """async ([databases, settings]) => {
  for (const [key, value] of Object.entries(settings)) localStorage.setItem(`ace-tiny-studio-${key}`, JSON.stringify(value));
  for (const [database, stores] of Object.entries(databases)) {
    const opening = indexedDB.open(database, 1);
    opening.onupgradeneeded = () => {
      for (const [name, records] of Object.entries(stores)) {
        const store = opening.result.createObjectStore(name, { keyPath: "id" });
        for (const { sound, ...record } of records) {
          store.put(sound ? { ...record, blob: new Blob([new Uint8Array(sound)]), peaks: new Float32Array(1200) } : record);
        }
      }
    };
    await new Promise((onsuccess, onerror) => Object.assign(opening, { onsuccess, onerror }));
  }
}"""
WATCH = """(node, pattern) => {
  const look = () => new RegExp(pattern).test(node.outerHTML) && (node.dataset.seen ??= pattern);
  new MutationObserver(look).observe(node, { attributes: true, childList: true });
}"""
STORED_IDS = """async () => {
  const { recall } = await import("./tab/store.js");
  return [...(await recall("takes")), ...(await recall("sources"))].map(({ id }) => id);
}"""


@contextlib.contextmanager
def shown_for_a_while(node, pattern):
  """The block makes the node's markup match, though that may be over before a slow test can look."""
  node.evaluate(WATCH, pattern)
  yield
  expect(node).to_have_attribute("data-seen", pattern)


def download(page, link):
  with page.expect_download() as started:
    link.click()
  return started.value


def button(scope, name):
  return scope.get_by_role("button", name=name, exact=True)


def field(page, name):
  return page.locator(f"#studio [name={name}]")


def unfolded(take):
  if button(take, "More").get_attribute("aria-expanded") == "false":
    button(take, "More").click()
  return take


def sound_of(page, take):
  return download(page, take.get_by_role("link", name="Download", exact=True))


def request_of(take):
  return json.loads(take.locator("pre").text_content())


def make(page, caption="a bell"):
  field(page, "caption").fill(caption)
  page.get_by_label("Seconds").fill("1")
  button(page, "Make a take").click()


def test_a_take_is_made_repainted_varied_extended_and_downloaded(studio, browser):
  with open_page(studio.url, browser) as page:
    takes = page.locator(".take")
    expect(page.locator("#link")).to_have_text("Ready")
    expect(page.locator("#untrained")).to_be_visible()
    assert_legible(page, "studio-empty")
    page.get_by_label("Seconds").fill("2")
    page.get_by_label("Seed", exact=True).fill("9007199254740993")  # No double holds it.
    field(page, "caption").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    expect(takes.locator("h3")).to_have_text([MARKUP])
    with shown_for_a_while(takes.get_by_role("slider"), 'aria-valuenow="[12]"'):
      button(takes, "Play").click()
    saved = sound_of(page, takes)
    first = soundfile.read(saved.path())[0]
    assert saved.suggested_filename == "img-src-x-onerror-alert-1-dark-techno-b-rain-b-9007199254740993.wav"
    assert first.shape == (2 * RATE, 2)

    button(unfolded(takes), "Repaint").click()
    expect(page.get_by_label("Repaint from")).to_have_value("0.67")
    box = page.locator("#source canvas").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.8, box["y"] + 30)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 30, steps=3)
    page.mouse.up()
    field(page, "caption").fill("Warm synthwave, night drive, analog bass")
    page.get_by_text("Sampler", exact=True).click()
    page.get_by_label("Steps", exact=True).fill("3")
    button(page, "Repaint the region").click()
    expect(takes).to_have_count(2)
    expect(takes.first.locator(".facts")).to_contain_text("Repaint of “<img src=x")
    assert not page.locator("main img").count()
    repainted = sound_of(page, takes.first).path()
    changed_s = np.flatnonzero((first != soundfile.read(repainted)[0]).any(axis=1))[[0, -1]] / RATE
    assert np.abs(changed_s - [0.8, 1.6]).max() < 0.03  # the region, and its crossfades of 25 ms
    request = json.loads(download(page, unfolded(takes.first).get_by_text("Request as JSON")).path().read_bytes())
    assert [request[name] for name in ("repainting_start", "repainting_end", "inference_steps")] == [0.8, 1.6, 3]

    page.locator("#reference [type=file]").set_input_files(UPLOAD)
    expect(page.locator("#reference .sound-name")).to_have_text("mine.wav")
    page.get_by_label("Repaint to").fill("0.5")
    with page.expect_request(f"**/synth?*reference={field(page, 'reference').input_value()}"):
      page.keyboard.press("Enter")
    expect(page.locator(".job.failed")).to_contain_text(re.compile("is empty.*“Repaint to \\(s\\)”"))
    assert_legible(page, "studio-repaint")
    button(page, "Dismiss").click()
    with shown_for_a_while(page.locator("#toast"), "Cannot read notes.wav"):
      page.locator("#source [type=file]").set_input_files({"name": "notes.wav", "mimeType": "audio/wav", "buffer": b"no audio"})

    expect(takes).to_have_count(3)
    button(takes.nth(1), "Reuse").click()
    expect(page.locator("#source .sound-name")).to_have_text(MARKUP)
    assert [field(page, name).input_value() for name in ("inference_steps", "shift")] == ["3", ""]  # The model chose the shift.
    button(page, "Repaint the region").click()
    expect(takes).to_have_count(4)
    assert sound_of(page, takes.first).path().read_bytes() == repainted.read_bytes()

    button(takes.last, "Variation").click()
    expect(takes).to_have_count(5)
    with page.expect_request("**/synth?*") as sent:
      page.route("**/synth?*", lambda route: route.fulfill(status=400, json={"error": "Only sent."}), times=1)
      button(takes.first, "Variation").click()
    assert sent.value.post_data_json["earlier_retakes"] == f"{request_of(takes.first)['retake_seed']}:0.3"
    button(page, "Dismiss").click()
    assert [request_of(takes.first)[name] for name in ("seed", "retake_variance")] == [9007199254740993, 0.3]
    varied = soundfile.read(sound_of(page, takes.first).path())[0]
    assert varied.shape == first.shape and not np.array_equal(varied, first)
    page.get_by_label("An extension adds").evaluate("select => select.add(new Option('', 1, true, true))")  # 10 s take longer.
    button(takes.first, "Extend").click()
    expect(takes).to_have_count(6)
    longer = soundfile.read(sound_of(page, takes.first).path())[0]
    assert len(longer) == 3 * RATE and np.array_equal(longer[: RATE // 2], varied[: RATE // 2])

    button(takes.first, "Lineage").click()
    expect(takes.locator(".facts b")).to_have_text(["Created", "Repaint", "Repaint", "Variation", "Extension"])
    page.get_by_text("Server log").click()
    expect(page.get_by_role("log")).to_contain_text("is queued (/synth)")
    assert_legible(page, "studio-lineage")


def test_a_plan_is_edited_before_it_is_rendered(studio, browser):
  with open_page(studio.url, browser) as page:
    takes, note = page.locator(".take"), page.locator("#codes-note")
    field(page, "caption").fill("a bell")
    field(page, "lyrics").fill("[Instrumental]")
    page.get_by_label("Seconds").fill("2")
    page.get_by_label("Seed", exact=True).fill("1")
    with page.expect_request("**/lm?*") as sent:
      button(page, "Inspire").click()
    expect(page.get_by_label("Tempo", exact=True)).not_to_have_value("")
    assert sent.value.post_data_json["lm_mode"] == "inspire" and note.is_hidden()
    expect(page.locator("#aside p")).to_have_text("a bell · [Instrumental]")

    page.get_by_label("Key", exact=True).fill("A minor")
    with page.expect_request("**/lm?*") as sent:
      page.route("**/lm?*", lambda route: route.fulfill(status=400, json={"error": "Only sent."}), times=1)
      button(page, "Inspire").click()
    button(page, "Dismiss").click()
    assert ("bpm" in sent.value.post_data_json, sent.value.post_data_json["keyscale"]) == (False, "A minor")

    with studio.frozen():
      button(page, "Plan").click()
      field(page, "caption").fill("a gong")
    expect(button(page, "Use the plan")).to_be_visible()  # It does not overwrite what was typed meanwhile.
    assert field(page, "caption").input_value() == "a gong"
    button(page, "Use the plan").click()
    expect(note).to_contain_text("for 2 s")
    field(page, "caption").fill("a gong")
    page.get_by_label("Tempo", exact=True).fill("77")
    expect(note).to_contain_text("written before your edits")
    page.get_by_text("Edit the codes").click()
    page.get_by_label("Audio codes", exact=True).fill("1,2,3,4,5")
    assert_legible(page, "studio-plan")
    page.reload()
    button(page, "Make a take").click()
    expect(takes).to_have_count(1)
    assert [request_of(takes)[name] for name in ("caption", "bpm", "duration", "audio_codes")] == ["a gong", 77, 1, "1,2,3,4,5"]

    button(page, "Start afresh").click()
    field(page, "caption").fill("a bell")
    field(page, "lyrics").fill("la la")
    page.get_by_label("Seconds").fill("1")
    page.get_by_text("Planner settings").click()
    page.get_by_label("Plan each take").check()
    page.get_by_label("Keep my caption").check()
    button(page, "Plan and make a take").click()
    expect(takes).to_have_count(2)
    planned = request_of(takes.first)
    assert (planned["caption"], planned["audio_codes"].count(","), "bpm" in planned) == ("a bell", 4, True)

    # Untrained weights ramble to the limit when they write lyrics, so these two jobs are only sent.
    with studio.frozen():
      with page.expect_response("**/lm?*") as formatting:
        button(page, "Format").click()
      with page.expect_response("**/understand?*source=*") as describing:
        button(unfolded(takes.first), "Describe").click()
      assert (formatting.value.request.post_data_json["lm_mode"], formatting.value.ok, describing.value.ok) == (
        "format",
        True,
        True,
      )
      for left in (1, 0):
        button(page, "Cancel").last.click()
        expect(page.locator("#jobs .job")).to_have_count(left)


def test_what_version_1_kept_in_the_browser_moves_to_the_library_whole(studio, browser):
  def sound(number):
    soundfile.write(file := io.BytesIO(), np.linspace(-1, 1, 2000) / number, 8000, format="WAV")
    return list(file.getvalue())

  sample = json.loads((SAMPLES / "studio-v1.json").read_bytes())
  oldest = sample["takes"] | {"sound": sound(1)}
  ids = [oldest["id"], "1" * 16 + "-0", "2" * 16 + "-0", "3" * 16 + "-0", "4" * 16]
  later = [
    {"sound": sound(2), "sourceId": ids[0], "warnings": ["The lyrics were cut."], "text": '{"caption":\r\n "repainted"}'},
    {"sound": sound(3), "sourceId": ids[4]},
    {"sound": list(b"damaged")},
  ]
  takes = [oldest, *(oldest | take | {"id": ids[n], "madeAt": oldest["madeAt"] + n} for n, take in enumerate(later, 1))]
  sources = [
    {"id": ids[0], "name": "chanson d'été", "madeAt": 1, "sound": sound(1)},  # a copy of the take that was repainted
    {"id": ids[4], "name": "<i>mine</i>.WAV", "madeAt": 2, "sound": sound(4)},
  ]
  finished = {"id": "1" * 16, "title": "repainted", "madeAt": 3, "route": "synth", "fields": {"caption": "repainted"}}
  databases = {
    "ace-tiny-studio": {"takes": takes, "jobs": [sample["jobs"], finished]},
    "ace-tiny-studio-sources": {"sources": sources},
  }
  draft = {"values": {"task": "cover", "caption": "half a thought", "source": ids[4]}, "safe": {}}
  with open_page(f"{studio.url}/health", browser) as page:  # The same origin, with no script that makes the database first.
    page.evaluate(STORE_VERSION_1, [databases, {"draft": draft, f"deleted-{ids[2]}": time.time() * 1000}])
    page.route("**/audio.wav", lambda route: route.fulfill(body="other bytes"))
    page.goto(studio.url)
    expect(page.locator("#moving p")).to_have_count(6)
    assert len(page.evaluate(STORED_IDS)) == 6  # Nothing is dropped unless it comes back the same.
    page.unroute("**/audio.wav")
    page.reload()
    expect(page.locator("#moving p")).to_have_count(1)
    assert page.evaluate(STORED_IDS) == [ids[3]]
    assert download(page, page.locator("#moving a").first).path().read_bytes() == b"damaged"

    expect(page.locator(".take h3")).to_have_text(["repainted", "chanson d'été", "<i>mine</i>.WAV"])
    assert len(list(studio.library.glob("[!.]*"))) == 4
    for record in (*takes[:3], sources[1]):
      moved = studio.ask(f"library/{record['id']}")[1]
      assert studio.open(f"library/{record['id']}/audio.wav").read() == bytes(record["sound"])
      assert round(datetime.fromisoformat(moved["made_at"]).timestamp() * 1000) == record["madeAt"]
      assert (moved["request"], moved["source"]) == (record.get("text"), record.get("sourceId"))
      assert (moved["warnings"], bool(moved["deleted_at"])) == (record.get("warnings", []), record["id"] == ids[2])
    assert sound_of(page, page.locator(".take").nth(1)).suggested_filename == "chanson-d-été-7.wav"
    expect(page.locator("#source .sound-name")).to_have_text("<i>mine</i>.WAV")
    assert field(page, "caption").input_value() == "half a thought"
    expect(page.locator("#jobs h3, .job.failed")).to_have_text([re.compile("no such job"), "slow jazz trio"])
    assert finished["id"] not in studio.log.read_text()  # The server does not know it either, but its take is there.


def test_the_library_by_keyboard_and_a_take_that_goes_live(studio, browser):
  shutil.copytree(SAMPLES / "library-v1", studio.library)
  for number in range(20):
    studio.add(f"{number:016}", name=f"old {number}", made_at=f"2020-01-01T00:00:{number:02}Z")
  with open_page(studio.url, browser) as page:
    titles, keys = page.locator(".take h3"), page.keyboard
    expect(titles).to_have_count(20)
    button(page, "Show more").click()
    expect(titles).to_have_count(22)
    keys.press("/")
    keys.type("DEMO")
    expect(titles).to_have_text(["démo.wav"])
    keys.press("ArrowDown")
    keys.press("F2")
    keys.type(f"{MARKUP}\n")
    expect(titles).to_have_text([MARKUP])
    keys.press("F")  # as with Caps Lock
    expect(button(page, "Favourite")).to_have_attribute("aria-pressed", "true")
    keys.press("Delete")
    expect(button(page, "Restore")).to_be_focused()
    assert_legible(page, "studio-deleted")
    keys.press("Enter")
    expect(button(page, "Play")).to_be_focused()

    page.reload()
    page.get_by_text("Favourites").click()
    expect(titles).to_have_text(["Été", MARKUP])
    lyrics = download(page, unfolded(page.locator(".take").first).get_by_text("Timed lyrics"))
    assert (lyrics.suggested_filename, lyrics.path().read_text()) == ("été-7.lrc", "[00:00.00]la la\n")
    button(unfolded(page.locator(".take").last), "Delete").click()
    expect(button(page, "Restore")).to_be_visible()
    with page.context.expect_page() as opened:
      button(page, "Go live").click()
    expect(opened.value.locator("#controls")).to_be_visible()
    assert opened.value.url == page.locator("#piece a").get_attribute("href") != studio.url
    opened.value.close()
    expect(page.locator("#piece p")).to_have_text("Live: Été")
    button(page.locator("#piece"), "Stop").click()
    expect(page.locator("#piece")).to_be_hidden()

    page.get_by_text("Trash", exact=True).click()
    expect(titles).to_have_text([MARKUP])
    double_tap(page.locator(".erase"))
    page.reload()
    page.get_by_text("Trash", exact=True).click()
    expect(titles).to_have_text([MARKUP])
    confirm(page.locator(".erase"))
    expect(page.locator("#no-takes")).to_be_visible()
    assert len(list(studio.library.glob("[!.]*"))) == 21


def test_typed_words_are_never_lost_and_a_bad_value_is_named_by_its_label(studio, browser):
  shutil.copytree(SAMPLES / "library-v1", studio.library)
  with open_page(studio.url, browser) as page:
    take, lyrics, seed = page.locator(".take").first, field(page, "lyrics"), field(page, "seed")
    lyrics.fill("[Verse]\nCafé lights")
    seed.fill("41")
    page.reload()
    assert (lyrics.input_value(), seed.input_value()) == ("[Verse]\nCafé lights", "41")
    button(unfolded(take), "Repaint").click()
    expect(page.locator("#source .sound-name")).to_have_text("Été")
    assert lyrics.input_value() == "[Verse]\nCafé lights"
    lyrics.fill("along the road")
    button(take, "Reuse").click()
    expect(lyrics).to_have_value("[Verse]\nla la")
    expect(page.locator("#studio .sound-name")).to_have_text(["démo.wav", "démo.wav"])  # its timbre and its source
    page.reload()
    button(page.locator("#aside li", has_text="along the road"), "Bring it back").click()
    expect(lyrics).to_have_value("along the road")
    expect(page.locator("#source .sound-name")).to_have_text("Été")
    expect(page.locator("#link")).to_have_text("Ready")
    assert field(page, "lrc").is_hidden()  # The miniature cannot time them.

    typed = '{"Description": "Infinity", "Key": "A minor", "infer_method": "sde"}'.encode("utf-16")
    page.locator("#request-file").set_input_files({"name": "song.json", "mimeType": "application/json", "buffer": typed})
    expect(field(page, "caption")).to_have_value("Infinity")
    assert [field(page, name).input_value() for name in ("keyscale", "solver")] == ["A minor", "sde"]
    expect(page.locator("#aside li", has_text="along the road")).to_have_count(1)

    button(page, "Start afresh").click()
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
    button(page, "Dismiss").click()
    page.get_by_label("Key", exact=True).fill("")
    fold.click()
    page.get_by_text("Stems", exact=True).click()
    page.locator("#source [type=file]").set_input_files(UPLOAD)
    expect(page.locator("#source .sound-name")).to_have_text("mine.wav")
    page.get_by_label("Action").select_option("Add")
    button(page, "Make the stem").click()
    expect(page.locator(".job.failed .stage")).to_have_text(re.compile("The task “Add” needs .* Use “Model” base."))
    assert field(page, "synth_model").is_visible()


def test_a_double_click_makes_one_job_whose_take_outlasts_a_reload_and_a_broken_network_or_library(studio, browser):
  with open_page(studio.url, browser) as page:
    jobs = page.locator("#jobs .job")
    field(page, "caption").fill("a bell")
    page.get_by_label("Seconds").fill("1")
    with studio.frozen():
      page.route("**/job?*", lambda route: route.abort())
      with page.expect_event("requestfailed"):
        double_tap(button(page, "Make a take"))
        assert jobs.count() == 1
      page.unroute("**/job?*")
      shutil.rmtree(studio.library)
      studio.library.touch()
    try:
      expect(jobs.get_by_role("link", name="Download 0.wav")).to_be_visible()
    finally:
      studio.library.unlink()
    expect(page.locator(".take, .job.failed")).to_have_class(["take"])
    expect(jobs).to_have_count(0)

    with studio.frozen():
      page.route("**/synth*", lambda route: None, times=1)  # The page is reloaded before the job arrives.
      with page.expect_request("**/synth*") as first:
        button(page, "Make a take").dblclick()
      with page.expect_response("**/synth*") as second:
        page.reload()
      with page.expect_response("**/synth*") as third:  # A server that has restarted knows no job.
        page.route("**/job?*", lambda route: route.fulfill(status=404, json={"error": "no such job"}), times=1)
      assert len({(sent.url, sent.post_data) for sent in (first.value, second.value.request, third.value.request)}) == 1
      job = f"job?id={third.value.json()['id']}"
      assert jobs.count() == 1
      page.route("**/job?*cancel=1", lambda route: route.abort())
      with page.expect_event("requestfailed"):
        button(page, "Cancel").click()
      assert "Not cancelled yet" in page.locator("#jobs").inner_text()
      page.reload()
      page.unroute("**/job?*cancel=1")
      until(lambda: page.locator(".take").count() and studio.ask(job)[1] == CANCELLED)
      expect(jobs).to_have_count(0)
