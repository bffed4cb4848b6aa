"""Against a server that each test starts on a free port of loopback."""

import asyncio
import re

import pytest
from aiohttp import web

from ace_tiny.errors import BadInput, Failure
from ace_tiny.web.address import ListenAddress
from ace_tiny.web.app import add_page, guarded_app
from tests.web import connected

TOKEN = "sixteen-letters-or-more"


@pytest.fixture
def ask(tmp_path):
  (tmp_path / "tab.html").write_text("<p>the tab</p>")
  (tmp_path / "tab.js").write_text("")
  (tmp_path / "tab.css").write_text("")

  async def act(request):
    if raised := {b"bad": BadInput, b"broken": Failure, b"bug": KeyError}.get(await request.read()):
      raise raised("The cause.")
    return web.json_response({})

  async def exchange(route, method, token, headers, body):
    app = guarded_app(ListenAddress(0, token=token), max_body_bytes=100)
    app.router.add_post("/act", act)
    add_page(app, "studio", tmp_path)
    async with connected(app) as (url, session):
      headers = {name: value.replace("OWN", url.rstrip("/")) for name, value in headers.items()}
      async with session.request(method, url + route, headers=headers, data=body) as response:
        return response.status, await response.text(), response.headers

  return lambda route="act", method="POST", token=None, headers=(), body=None: asyncio.run(
    exchange(route, method, token, dict(headers), body)
  )


@pytest.mark.parametrize(
  ("headers", "status"),
  [
    ({}, 200),
    ({"Origin": "OWN", "Sec-Fetch-Site": "same-origin"}, 200),
    ({"Host": "LocalHost:9", "Origin": "http://localhost:9"}, 200),
    ({"Host": "[::1]:9"}, 200),
    ({"Origin": "http://other.example"}, 403),
    ({"Origin": "OWN0"}, 403),
    ({"Origin": "null"}, 403),
    ({"Sec-Fetch-Site": "cross-site"}, 403),
    ({"Sec-Fetch-Site": "same-site"}, 403),
    ({"Host": "other.example", "Origin": "http://other.example"}, 403),
    ({"Host": "127.0.0.1.other.example:80"}, 403),
  ],
)
def test_only_its_own_page_and_programs_may_drive_it(ask, headers, status):
  assert ask(headers=headers)[0] == status


@pytest.mark.parametrize(
  ("route", "headers", "status"),
  [
    ("act", {}, 401),
    ("act?token=wrong", {}, 401),
    ("act?token=%C3%A9", {}, 401),
    (f"act?token={TOKEN}", {}, 200),
    ("act", {"Authorization": f"bearer {TOKEN}", "Host": "studio.example", "Origin": "https://studio.example"}, 200),
    ("act", {"Authorization": f"Bearer {TOKEN}", "Origin": "http://other.example"}, 403),
  ],
)
def test_a_token_is_needed_once_there_is_one(ask, route, headers, status):
  assert ask(route, token=TOKEN, headers=headers)[0] == status


def test_refusals_are_json(ask):
  async def unmeasured():
    yield bytes(101)

  answers = [
    ask(body=b"bad"),
    ask(body=b"broken"),
    ask(body=b"bug"),
    ask(body=b"plain", headers={"Content-Encoding": "gzip"}),
    ask(body=bytes(101)),
    ask(body=unmeasured()),
    ask("absent"),
    ask(method="GET"),
  ]
  assert [status for status, _, _ in answers] == [400, 503, 500, 400, 413, 413, 404, 405]
  assert all(text.startswith('{"error": "') for _, text, _ in answers) and answers[-1][2]["Allow"] == "POST"


def test_the_page_and_its_files_need_no_token_and_nothing_else_is_served(ask):
  status, html, headers = ask("", "GET", TOKEN, {"Sec-Fetch-Site": "cross-site"})
  assert (status, "<p>the tab</p>" in html, "default-src 'self'" in headers["Content-Security-Policy"]) == (200, True, True)
  assert {ask(route, "GET", TOKEN)[0] for route in re.findall(r'(?:src|href)="(.*?)"', html)} == {200}
  assert ask("shell/..%2Fguard.py", "GET")[0] == 404


@pytest.mark.parametrize(("host", "token", "cause"), [("0.0.0.0", None, "needs --token"), ("127.0.0.1", "short", "16 to 256")])
def test_an_open_port_is_refused_before_it_listens(host, token, cause):
  with pytest.raises(BadInput, match=cause):
    ListenAddress(0, host, token)
