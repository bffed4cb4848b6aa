"""Errors that name settings, as each front end words them."""

import logging

import msgspec
import pytest

from ace_tiny import BadInput, Model
from ace_tiny.cli.main import run
from ace_tiny.errors import Part, Setting, as_flag, as_keyword, hint
from ace_tiny.server.messages import as_client_term
from ace_tiny.system.logs import FlagFormatter, collect_warnings

ERROR = BadInput("Add ", Setting("source"), " or ", Setting("dit", "base"), ".", hint(" See ", Setting("adapters"), "."))


@pytest.mark.parametrize(
  ("wording", "message"),
  [
    (as_flag, "Add --src-audio or --dit base. See --adapters."),
    (as_keyword, "Add `source` or dit='base'."),
    (as_client_term, "Add the form part `audio` or `synth_model` base. See the server's --adapters."),
  ],
)
def test_each_front_end_words_an_error_that_came_from_another_process(wording, message):
  parts = msgspec.json.decode(msgspec.json.encode(ERROR.parts), type=tuple[Part, ...])
  assert BadInput(*parts).worded(wording) == message


def test_python_is_told_of_keywords_and_the_command_line_of_flags(capsys, tmp_path):
  with pytest.raises(BadInput, match=r"^dit='other' is not in"):
    Model("miniature", dit="other")
  assert run(["generate", "a bell", "--model=miniature", "--dit=other", "--out", str(tmp_path / "a.wav")]) == 2
  assert "--dit other is not in" in capsys.readouterr().err


@pytest.mark.parametrize("also_log", [True, False])
def test_a_warning_is_worded_for_the_client_and_for_the_log(caplog, also_log):
  log = logging.getLogger("collected.child")
  caplog.set_level(logging.INFO)
  with collect_warnings("collected", also_log=also_log) as warnings:
    log.info("Not a warning.")
    log.warning("%s lasts %d s.", Setting("source"), 3)
    logging.getLogger("other").error("Not of the request.")
  log.warning("Too late.")

  assert warnings.take(as_client_term) == ("the form part `audio` lasts 3 s.",)
  assert warnings.take(as_client_term) == ()
  logged = [FlagFormatter().format(record) for record in caplog.records]
  assert ("--src-audio lasts 3 s." in logged) == also_log and logged[-1] == "Too late."
