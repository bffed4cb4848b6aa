"""Draws prompts as users write them, each with the controls that it should mean.

The text encoder learns to write the controls into a row of the condition, and the DiT to read it, so each is trained alone.
"""

import string
import tomllib
from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from ace_tiny.analysis.key import TONICS
from ace_tiny.prompt import BPM_RANGE, INSTRUCTIONS, Prompt, Task
from ace_tiny.units import Floats
from composer.music import roles
from pocket.configs import WIDTH
from pocket.styles import KEYS, ROLES, STYLES, nearest_key

PLAYABLE_BPM = (60, 150)
MAX_ENDING_S = 60  # A longer piece is given no ending.
POSITION_UNIT_S = 16

# A genre casts three votes for its style, and an instrument or a mood casts one.
GENRE_VOTES = 3
GENRES = {
  "ambient": "ambient,drone,meditation,new age,soundscape,lullaby",
  "lofi": "lo-fi,lofi,hip hop,hip-hop,boom bap,downtempo,chillhop,rap,trap,soul,reggae",
  "techno": "techno,house,trance,edm,electronica,disco,nu-disco,dance,dub,funk",
  "synthwave": "synthwave,retrowave,synthpop,outrun,vaporwave,chiptune,80s",
  "orchestral": "orchestral,orchestra,cinematic,classical,symphony,soundtrack,trailer",
  "folk": "folk,country,shanty,medieval,bluegrass,celtic,acoustic",
  "jazz": "jazz,bossa nova,swing,blues,bebop,lounge",
  "rock": "rock,pop,indie,punk,metal,drum and bass,breakbeat",
}
HINTS = {
  "ambient": "calm,pads,piano,airy,gentle,sleep,peaceful,quiet,bells,slow,drones",
  "lofi": "dusty,mellow,rhodes,tape,vinyl,chill,study,beat",
  "techno": "kick,club,hypnotic,stabs,four-on-the-floor,electronic,minimal,funky",
  "synthwave": "synth,neon,night,analog,retro,arpeggio,drive",
  "orchestral": "strings,brass,epic,tense,timpani,taiko,violins,cellos,horns,battle,fantasy,score",
  "folk": "lute,fiddle,banjo,fingerpicked,recorder,tambourine,flute,ukulele",
  "jazz": "trio,saxophone,brushed,upright,vibraphone,trumpet,walking",
  "rock": "guitar,energetic,distorted,heavy,electric,loud,anthem",
}
STYLE_OF_UNKNOWN_WORDS = "lofi"
NO_DRUMS = ("no drums", "without drums", "drumless")
COMMON_WORDS = (
  "a the and with of on in for about at to music song track instrumental warm dark soft deep bright light low wide fast happy "
  "sad drums bass chords melody solo vocal vocals female male rain window room sea steady full high energy no lead groove"
)


class PromptControls(NamedTuple):
  """What the model takes from a prompt."""

  style: str
  role: str
  key: str | None
  bpm: int | None
  drums: bool
  duration_s: int

  def row(self) -> Floats:
    """The controls as a row of the condition."""
    choices = [self.style == name for name in STYLES] + [self.role == name for name in ROLES] + [self.key == k for k in KEYS]
    ends = self.duration_s <= MAX_ENDING_S
    duration = [ends, ends * (self.duration_s / POSITION_UNIT_S - 2)]
    values = np.concatenate([[1], choices, [not self.drums], duration, _tempo_features(self.bpm)])
    return 2 * np.pad(values, (0, WIDTH - len(values))).astype(np.float32)


def playable_bpm(bpm: int) -> int:
  """A tempo out of range is played at its half or its double."""
  return round(bpm / 2) if bpm > PLAYABLE_BPM[1] else 2 * bpm if bpm < PLAYABLE_BPM[0] else bpm


def _tempo_features(bpm: int | None) -> Floats:
  """Smooth in the tempo, at several scales, so that what is learned at one tempo serves those near it."""
  place = ((bpm or 0) - PLAYABLE_BPM[0]) / (PLAYABLE_BPM[1] - PLAYABLE_BPM[0])
  orders = np.arange(1, 9)
  angles, weights = 0.8 * np.pi * orders * place, orders**-0.5
  features = np.concatenate([[1, 4 * place - 2], weights * np.cos(angles), weights * np.sin(angles)])
  return np.asarray(features * (bpm is not None))


def _score_vocabulary() -> tuple[list[str], dict[str, list[str]]]:
  """The words of the shipped scores' captions, and every phrase that stands for each role."""
  phrases = {name: [words, words, words, name if words else ""] for name, words in roles.ROLES.items()}
  words = COMMON_WORDS.split()
  for path in sorted(files("composer.music.scores").iterdir(), key=lambda path: path.name):
    score = tomllib.loads(path.read_text()) if path.name.endswith(".toml") else {"roles": {}, "states": {}}
    for name, phrase in score["roles"].items():
      phrases.get(name, phrases["verse"]).append(phrase)
    words += [word.strip(",").lower() for state in score["states"].values() for word in state["caption"].split()]
  voting = set(",".join([*GENRES.values(), *HINTS.values()]).replace(" ", ",").split(","))
  return sorted(set(words) - voting - {"no"}), phrases


NEUTRAL_WORDS, ROLE_PHRASES = _score_vocabulary()


def pick(rng: np.random.Generator, names: Iterable[str]) -> str:
  options = list(names)
  return options[rng.integers(len(options))]


def draw(rng: np.random.Generator, length: int, made_up_words: bool = True) -> tuple[str, PromptControls]:
  """Draws the text that the encoder reads, with about `length` words that say nothing, and the controls that it means."""
  style, words = _voting_words(rng)
  drums = rng.random() > 0.4  # Were it rare, always answering "drums" would cost too little.
  words += [] if drums else [pick(rng, NO_DRUMS)]
  for _ in range(rng.integers(not words, length, endpoint=True)):
    made_up = "".join(rng.choice(list(string.ascii_lowercase + "aeiou" * 3 + "é7雨"), rng.integers(2, 9)))
    words.append(made_up if made_up_words and rng.random() < 0.25 else pick(rng, NEUTRAL_WORDS))
  spelt = [word.capitalize() if rng.random() < 0.25 else word for word in rng.permutation(words)]
  role = "plain" if rng.random() < 0.15 else pick(rng, ROLE_PHRASES)
  key = pick(rng, KEYS) if rng.random() < 0.5 else f"{pick(rng, [*TONICS, 'Db', 'G#'])} {pick(rng, ['major', 'minor'])}"
  bpm = int(rng.integers(*((60, 150) if rng.random() < 0.8 else BPM_RANGE), endpoint=True))
  prompt = Prompt(
    "".join(word + pick(rng, [" ", ", "]) for word in spelt).rstrip(" ,"),
    bpm=bpm if rng.random() < 0.85 else None,
    keyscale=key if rng.random() < 0.7 else None,
    timesignature=pick(rng, ["4", "3", "4/4"]) if rng.random() < 0.3 else None,
  )
  task: Task = list(INSTRUCTIONS)[rng.integers(3 if rng.random() < 0.9 else len(INSTRUCTIONS))]
  duration_s = int(rng.integers(5, 65) if rng.random() < 0.8 else rng.integers(1, 601))
  text = roles.with_role(prompt, pick(rng, ROLE_PHRASES[role])).caption_text(task, duration_s)
  # The DiT wanders by a tenth when it has no tempo, except in a cover, whose source holds every beat.
  tempo = playable_bpm(bpm) if prompt.bpm else None if task == "cover" else STYLES[style].bpm
  return text, PromptControls(style, role, prompt.keyscale and nearest_key(key), tempo, drums, duration_s)


def _voting_words(rng: np.random.Generator) -> tuple[str, list[str]]:
  """Words with one clear winner, most of them of one style."""
  while True:
    main, votes, words = pick(rng, GENRES), Counter[str](), []
    for _ in range(rng.choice(6, p=[0.06, 0.34, 0.25, 0.15, 0.12, 0.08])):
      style, is_genre = main if rng.random() < 0.6 else pick(rng, GENRES), rng.random() < 0.4
      words.append(pick(rng, (GENRES if is_genre else HINTS)[style].split(",")))
      votes[style] += GENRE_VOTES if is_genre else 1
    (winner, winning_votes), (_, second) = [*votes.most_common(2), (STYLE_OF_UNKNOWN_WORDS, 0), ("", -1)][:2]
    if winning_votes > second:
      return winner, words
