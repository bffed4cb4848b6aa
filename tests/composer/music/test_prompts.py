import pytest

from composer.music.prompts import LyricSchedule


def test_lyrics_begin_again_after_a_break_and_untagged_lines_take_the_roles_tag():
  assert (
    LyricSchedule("one\r\n\r\n two \n").between(8, 32, "chorus") == "[Chorus]\none\ntwo\n\n[Instrumental]\n\n[Chorus]\none\ntwo"
  )


def test_only_the_last_section_is_told_to_end():
  lyrics = LyricSchedule("[Verse]\none\n[Outro]\ntwo\n[Fade Out]")
  assert lyrics.between(8, 16, "bridge") == "[Verse]\none\n\n[Bridge]\ntwo"
  assert lyrics.between(8, 16, "outro") == "[Verse]\none\n\n[Verse]\ntwo\n\n[Outro]"
  assert lyrics.role_at(13) is None


def test_a_tag_with_no_lines_takes_time_and_nothing_is_sung_before_the_start():
  lyrics = LyricSchedule("[Guitar Solo]\n[Pre-Chorus]\none")
  assert lyrics.between(-12, 20, "verse") == "[Instrumental]\n\n[Guitar Solo]\n\n[Pre-Chorus]\none"
  assert [lyrics.role_at(t_s) for t_s in (-5, 9, 17)] == [None, None, "prechorus"]


@pytest.mark.parametrize(
  ("text", "role", "field"),
  [
    ("[Instrumental]", "chorus", "[Instrumental]\n[Chorus]"),
    ("[instrumental]\n", "intro", "[Instrumental]\n[Intro]"),
    ("[Instrumental]", "plain", "[Instrumental]"),
  ],
)
def test_an_instrumental_gets_the_roles_tag(text, role, field):
  assert LyricSchedule(text).between(100, 148, role) == field


def test_tags_alone_advance_too_and_a_tag_may_share_its_line_with_words():
  assert LyricSchedule("[Drop]\n[Chorus]\n[Outro]").between(16, 32, "verse") == "[Chorus]\n\n[Instrumental]"
  assert LyricSchedule("[Verse] one\n[Outro] two").between(8, 16, "chorus") == "[Verse]\none\n\n[Chorus]\ntwo"
