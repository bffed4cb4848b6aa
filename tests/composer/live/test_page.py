import os
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from ace_tiny.web.address import ListenAddress
from composer.backends.base import BackendSpec
from composer.daemon.session import SessionSetup
from composer.live.async_client import AsyncClient
from composer.live.server import LiveServer
from composer.music.roles import ROLES
from composer.music.score import SHIPPED, read_score
from composer.protocol.control import Status, Steer, Steered
from composer.renderer.spec import Destination
from evidence.soak.tone_backend import pitch_hz
from tests.browser import PHONE, assert_legible, confirm, double_tap, open_page, screenshot
from tests.composer.live.rig import live_run
from tests.composer.rig import RATE, until

TOKEN = "a-token-for-the-tests"
MARKUP = "<img src=x onerror=alert(1)> dark techno & <b>rain</b>"
EAVESDROP = """() => {
  const start = AudioBufferSourceNode.prototype.start;
  AudioBufferSourceNode.prototype.start = function (when) {
    if (this.buffer.length >= 3840) window.heard = [...this.buffer.getChannelData(0)];
    start.call(this, when);
  };
}"""


def heard_hz(page):
  pcm = np.array(page.evaluate("window.heard") or [0.0])
  return np.abs(np.fft.rfft(pcm * np.hanning(len(pcm)), RATE)).argmax()


@pytest.mark.posix
def test_a_listener_hears_and_steers_the_stream(cache):
  with live_run("--score", "adventure", "--role", "plain", token=TOKEN) as run, open_page(run.url) as page:
    expect(page.locator("#link")).to_have_text("Locked")
    page.goto(run.url + run.query)
    expect(page.locator("#link")).to_have_text("Live")
    expect(page.locator("#caption")).to_contain_text("Fantasy orchestral score")
    expect(page.get_by_role("button", name="explore")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#untrained")).to_be_visible()

    page.evaluate(EAVESDROP)
    for key in ("Tab", "Tab", "Enter", "Tab"):  # past the tabs, press Listen, and on to the caption
      page.keyboard.press(key)
    until(lambda: abs(heard_hz(page) - pitch_hz(run.now()["caption"])) < 3)
    worker_pid = run.now()["worker_pid"]
    os.kill(worker_pid, signal.SIGSTOP)  # so that the change is still to come, however slow the browser
    page.keyboard.insert_text(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#coming")).to_contain_text(f"Next: {MARKUP} lands")
    screenshot(page, "live-coming")
    os.kill(worker_pid, signal.SIGKILL)
    expect(page.locator("#faults")).to_contain_text("The worker")
    expect(page.locator("#caption")).to_have_text(MARKUP)
    until(lambda: abs(heard_hz(page) - pitch_hz(MARKUP)) < 3)
    assert not page.locator("main img").count()

    page.get_by_label("Timing").select_option("bar")
    for field, name in (("state", "battle"), ("event", "discovery")):
      with page.expect_response("**/steer?*") as answer:
        page.get_by_role("button", name=name).click()
      assert (answer.value.request.post_data_json, answer.value.status) == ({field: name, "at": "bar"}, 200)
    page.get_by_label("Filter").press("Home")
    until(lambda: run.now()["lowpass_hz"] == 100)
    screenshot(page, "live-desktop")

    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="light")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#link")).to_have_text("Paused")
    assert_legible(page, "live-paused")
    page.get_by_role("tab", name="Live").press("ArrowRight")
    expect(page.get_by_text("ace-tiny serve")).to_be_visible()
    page.keyboard.press("ArrowLeft")
    double_tap(page.locator("#end"))
    expect(page.locator("#end")).to_have_text("End the music")  # once it has stopped asking
    assert run.now()["phase"] == "paused"
    confirm(page.locator("#end"))
    expect(page.locator("#link")).to_have_text("Ended")
    expect(page.locator("#listen")).to_have_attribute("aria-pressed", "false")


def test_a_listener_blends_queues_and_sets_the_intensity_and_the_adapter(cache, tmp_path, monkeypatch, caplog):
  """The server alone, with a daemon that obeys everything."""
  commands = []

  async def call(client, command, kind):
    commands.append(command)
    return Steered(0.5)

  def sent(act):
    with page.expect_response("**/steer"):
      act()
    return commands.pop()

  monkeypatch.setattr(AsyncClient, "call", call)
  caplog.set_level("INFO", "composer.live.server")
  (tmp_path / "s.toml").write_text('schedule = [{ state = "town", for = "1 h" }]\n' + (SHIPPED / "adventure.toml").read_text())
  status = Status(
    phase="playing", caption="dub", blend=MARKUP, weight=0.3, queue=(MARKUP,), adapters=("jazz", MARKUP), adapter="jazz"
  )
  with LiveServer(read_score(str(tmp_path / "s.toml"), None, ROLES), ListenAddress(0), None) as server:
    server.attach(SessionSetup(worker=BackendSpec(), destination=Destination())).on_status(status)
    with open_page(caplog.records[-1].args[0]) as page:
      expect(page.locator("#queue li")).to_have_text([MARKUP])
      expect(page.locator("#weight-text")).to_have_text(f"30% {MARKUP}")
      expect(page.locator("#scheduled")).to_contain_text("Scheduled: town in")
      assert_legible(page, "live-queue")
      assert not page.locator("main img").count()

      assert sent(lambda: page.get_by_label("Intensity").fill("50")) == Steer(intensity=0.5)
      assert sent(lambda: page.get_by_label("Strength").fill("1.5")) == Steer(adapter_scale=1.5)
      assert sent(lambda: page.locator("#adapter").select_option(MARKUP)) == Steer(adapter=MARKUP)
      for name, meant in (("Blend", Steer(caption="rain", weight=0.5)), ("Queue", Steer(caption="rain", queue=True))):
        page.get_by_label("New caption").fill("rain")
        assert sent(page.get_by_role("button", name=name, exact=True).click) == meant
        expect(page.get_by_label("New caption")).to_be_empty()
      page.get_by_label("Faders and captions move").select_option("8")
      assert sent(lambda: page.locator("#weight").fill("90")) == Steer(weight=0.9, over_s=8)
      page.get_by_label("As a request").check()
      assert sent(page.get_by_role("button", name="town").click) == Steer(state="town", queue=True)
      assert sent(page.get_by_role("button", name="Clear the queue").click) == Steer(queue=False)


@pytest.mark.posix
def test_the_page_tells_what_is_pending_keeps_one_clock_and_notices_a_server_that_hangs(cache):
  with live_run("--score", "adventure") as run, open_page(run.url) as page:
    page.set_viewport_size(PHONE)
    expect(page.locator("#link")).to_have_text("Live")
    page.get_by_role("button", name="Pause").tap()  # so that nothing lands, however slow the browser
    expect(page.locator("#link")).to_have_text("Paused")
    for name in ("battle", "auto"):
      page.get_by_role("button", name=name).tap()
      expect(page.get_by_role("button", name=name)).to_have_attribute("aria-busy", "true")
    expect(page.get_by_role("button", name="battle")).to_have_css("outline-style", "dashed")
    expect(page.locator(".coming")).to_contain_text(["Next: battle, auto"] * 2)
    assert_legible(page, "live-pending")

    now = until(lambda: (now := run.now())["seconds"] > now["timeline"]["position_s"] + 2 and now)
    minutes, seconds = divmod(int(now["timeline"]["position_s"]), 60)  # as the timeline's axis has it
    expect(page.locator("#context")).to_contain_text(f"{minutes}:{seconds:02} · explore")

    page.get_by_role("button", name="Resume").tap()
    expect(page.locator("#link")).to_have_text("Live")
    run.process.send_signal(signal.SIGSTOP)
    try:
      expect(page.locator("#link")).to_have_text("Reconnecting")
    finally:
      run.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("button", name="battle")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#coming")).to_have_text("Nothing is waiting to land.")
    expect(page.locator("#link")).to_have_text("Live")
