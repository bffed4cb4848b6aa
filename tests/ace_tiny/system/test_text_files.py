import pytest

from ace_tiny import BadInput
from ace_tiny.system.text_files import decode_text, read_text

UNICODE = ["", "a", "é", "£5 €6", "¿Qué?", "~{ab~}", "+AGE-", "🎵", "Привет", "夜の道"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_exact_however_short(encoding):
  assert [decode_text(text.encode(encoding)) for text in UNICODE] == UNICODE


@pytest.mark.parametrize(
  ("text", "encoding"),
  [
    ("Café", "cp1252"),
    ("Don’t stop – “go”…", "cp1252"),
    ("Größe", "cp1252"),
    ("Mañana será otro día", "cp1252"),
    ("[Verse]\r\nCafé lights along the road\r\n", "cp1252"),
    ("Zażółć gęślą jaźń", "cp1250"),
    ("Привет, мир", "cp1251"),
    ("夜の道を走る", "cp932"),
    ("月亮代表我的心", "gbk"),
    ("사랑해요 당신을", "cp949"),
  ],
)
def test_what_notepad_calls_ansi(text, encoding):
  assert decode_text(text.encode(encoding)) == text


def test_the_only_accent_may_come_late():
  text = "a line of words\n" * 20_000 + "Café"
  assert decode_text(text.encode()) == text


def test_a_file_has_line_feeds_and_a_limit(tmp_path):
  (path := tmp_path / "a.txt").write_bytes(b"one\r\ntwo\rthree\n")
  assert read_text(path, 15) == "one\ntwo\nthree\n"
  with pytest.raises(BadInput, match="limit of 14 bytes"):
    read_text(path, 14)
  path.write_bytes(bytes(range(256)))
  with pytest.raises(BadInput, match="not text"):
    read_text(path, 256)
