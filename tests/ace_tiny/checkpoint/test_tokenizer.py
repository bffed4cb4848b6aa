"""What the model is given of a long prompt, read back by the `tokenizers` library from the model's own file."""

from types import SimpleNamespace

import pytest
import tokenizers

from ace_tiny import BadInput, Request
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.tokenizer import Tokenizer
from ace_tiny.pipeline.task_inputs import caption_ids
from ace_tiny.prompt import Prompt
from composer.music.roles import ROLES, with_role
from tests.material import MINIATURE

OFFICIAL = tokenizers.Tokenizer.from_file(str(MINIATURE / "Qwen3-Embedding-0.6B" / "tokenizer.json"))
LONG = "warm synthwave, " + ", ".join(f"layer {i} of strings" for i in range(200))
HINTS = "- bpm: 112\n- timesignature: N/A\n- keyscale: F# minor\n"


@pytest.fixture
def tokenizer():
  return Tokenizer(locate(ModelChoice("miniature")).text)


@pytest.mark.parametrize("caption", [LONG, "warm synthwave" + "夜の道を走る" * 200], ids=["words", "no spaces"])
def test_the_role_the_tempo_and_the_key_outlast_a_long_caption(tokenizer, caplog, caption):
  for words in filter(None, ROLES.values()):
    ids = tokenizer.caption_ids(with_role(Prompt(caption, bpm=112, keyscale="F# minor"), words), "repaint", 48)
    text = OFFICIAL.decode(ids, skip_special_tokens=False)
    assert 230 < len(ids) <= 256 and "# Caption\nwarm synthwave" in text and "\ufffd" not in text
    assert text.endswith(f", {words}\n\n# Metas\n{HINTS}- duration: 48 seconds\n<|endoftext|>\n<|endoftext|>")
  [warning] = caplog.messages
  assert "caption is too long" in warning


def test_a_prompt_is_untouched_up_to_the_limit(tokenizer, caplog):
  lengths = []
  for count in range(1, 256):
    want = OFFICIAL.encode((prompt := Prompt("~" * count)).caption_text("text2music", 30)).ids
    got = tokenizer.caption_ids(prompt, "text2music", 30)
    assert (got == want and not caplog.messages) if len(want) <= 256 else (len(got) <= 256 and caplog.messages)
    lengths.append(len(want))
  assert {256, 257} < set(lengths)


@pytest.mark.parametrize(
  "fields", [{}, {"task_type": "lego", "track": "bass"}, {"task_type": "cover", "audio_cover_strength": 0.5}]
)
def test_every_prompt_of_a_request_keeps_its_hints(tokenizer, fields):
  request = Request(LONG, bpm=112, keyscale="F# minor", duration=30, **fields)
  for ids in caption_ids(SimpleNamespace(tokenizer=tokenizer), request):
    assert len(ids) <= 256 and HINTS in OFFICIAL.decode(ids)


def test_tracks_that_fill_the_prompt_are_refused(tokenizer):
  with pytest.raises(BadInput, match="no room for a caption"):
    caption_ids(SimpleNamespace(tokenizer=tokenizer), Request("jazz", task_type="complete", track="bass," * 300))


def test_a_cut_in_the_lyrics_is_told_with_its_place(tokenizer, caplog):
  tokenizer.lyric_ids(Prompt("jazz", "la\n" * 100))
  ids = tokenizer.lyric_ids(Prompt("jazz", "\n".join(f"line {i}" for i in range(2000))))
  [warning] = caplog.messages
  assert len(ids) == 2048 and warning.endswith(f"cut after {OFFICIAL.decode(ids)[-30:]!r}.")
