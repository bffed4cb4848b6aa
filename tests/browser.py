"""A headless Chromium, and the checks that every page must pass."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PHONE, DESKTOP = {"width": 320, "height": 640}, {"width": 1200, "height": 860}
PATIENCE_MS = 180_000  # Only a failing test waits this long.
# Each window would load the address bar's own pages, which costs more than ours. The list replaces Playwright's, so it also
# names those of its features that would reach for the network.
UNUSED_FEATURES = (
  *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup", "InitialWebUI", "SpareRendererForSitePerProcess"),
  *("AimEnabled", "HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "LensOverlay", "MediaRouter"),
  *("NetworkTimeServiceQuerying", "OptimizationHints", "PreconnectToSearch", "PaintHolding", "DestroyProfileOnBrowserClose"),
)
FLAGS = ["--disable-gpu", "--disable-software-rasterizer", f"--disable-features={','.join(UNUSED_FEATURES)}"]
CONTRAST = Path(__file__).with_name("contrast.js").read_text(encoding="utf-8")
OVERFLOW = """() => [document.documentElement, ...document.querySelectorAll("button, .button, .card")]
  .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.outerHTML.slice(0, 80))"""


@contextlib.contextmanager
def open_browser():
  """The system's, or else Playwright's own. `tools/setup test` installs one, and with neither the test fails."""
  expect.set_options(timeout=PATIENCE_MS)
  chromium = shutil.which("chromium") or shutil.which("google-chrome")
  with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=FLAGS) as browser:
    yield browser


@contextlib.contextmanager
def open_page(url, browser=None):
  """A page at `url`, which fails the test if a script throws, breaks the content policy, or asks another server for anything."""
  own, troubles = "/".join(url.split("/")[:3]) + "/", []
  with (
    contextlib.nullcontext(browser) if browser else open_browser() as browser,
    browser.new_context(viewport=DESKTOP, color_scheme="dark", has_touch=True, reduced_motion="reduce") as context,
  ):
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and troubles.append(message.text))
    page.on("request", lambda request: request.url.removeprefix("blob:").startswith(own) or troubles.append(request.url))
    page.goto(url)
    yield page
  assert not troubles


def screenshot(page, name):
  """Kept only if SCREENSHOTS names a folder."""
  if folder := os.environ.get("SCREENSHOTS"):
    page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


def overflows(page):
  """The page, and each card and button, whose content is wider than it is."""
  return page.evaluate(OVERFLOW)


def assert_legible(page, name):
  """As it stands, the page fits a desktop and a 320 px phone, and has no faint text in light or dark."""
  for size, scheme in ((PHONE, "light"), (DESKTOP, "dark")):
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme)
    screenshot(page, f"{name}-{size['width']}")
    assert (overflows(page), page.evaluate(CONTRAST)) == ([], []), f"at {size['width']} px, in {scheme}"


def double_tap(button):
  """Two presses that, unlike a double click, carry no count. They come together however busy the machine is."""
  button.evaluate("button => { button.click(); button.click(); }")


def confirm(button):
  """Press a button that asks first, read its question, and press again."""
  button.evaluate("async button => { button.click(); await new Promise((done) => setTimeout(done, 800)); button.click(); }")
