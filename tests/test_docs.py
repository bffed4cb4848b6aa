"""The manual's links lead somewhere, and results/ holds only what the manual cites."""

import re
from urllib.parse import unquote

import pytest

from tests.material import ROOT

DOCS = ROOT / "docs"
PAGES = sorted([*DOCS.rglob("*.md"), ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"])
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)")
HEADING = re.compile(r"^#+ (.+)", re.MULTILINE)


def prose(page):
  return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def links(page):
  """The file and the anchor of each relative link."""
  return [
    ((page.parent / unquote(path)).resolve() if path else page, anchor) for path, anchor in RELATIVE_LINK.findall(prose(page))
  ]


def anchors(page):
  """The anchors that GitHub gives a page's headings."""
  return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in HEADING.findall(prose(page))}


def linked_files(page):
  return {target for target, _ in links(page)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_exists(page):
  broken = [
    (target, anchor) for target, anchor in links(page) if not target.exists() or (anchor and anchor not in anchors(target))
  ]
  assert not broken


def test_the_index_links_to_every_page():
  index = DOCS / "README.md"
  assert not {page.resolve() for page in DOCS.rglob("*.md") if page != index} - linked_files(index)


def test_every_stored_result_is_cited():
  stored = {path.resolve() for path in (ROOT / "results").glob("[!.]*")}
  assert stored
  assert not stored - linked_files(DOCS / "results.md"), "Cite these in docs/results.md, or delete them."
