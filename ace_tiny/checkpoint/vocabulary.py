"""Qwen's byte-level BPE as plain lists, which is all that a GGUF file keeps of it."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from ace_tiny.errors import BadInput

SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
END_OF_TEXT = "<|endoftext|>"
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
THINK, THINK_END = "<think>", "</think>"
FIRST_CODE = "<|audio_code_0|>"

QWEN_BASE_TOKENS = 151_643
_QWEN_OTHERS = (
  *(f"<|{name}_{side}|>" for name in ("object_ref", "box", "quad", "vision") for side in ("start", "end")),
  *("<|vision_pad|>", "<|image_pad|>", "<|video_pad|>", "<tool_call>", "</tool_call>"),
  *(f"<|{name}|>" for name in ("fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "repo_name", "file_sep")),
  *("<tool_response>", "</tool_response>"),
)


@dataclass(frozen=True)
class Vocabulary:
  """A tokenizer's tokens, merges and added tokens."""

  tokens: list[str]  # by id
  merges: list[str]  # each two tokens with a space between
  added: dict[str, int]  # the tokens that follow, matched literally

  @staticmethod
  def implied(tokens: list[str], merges: list[str], codes: bool = False) -> "Vocabulary":
    """With the added tokens that GGUF leaves out: Qwen3's after Qwen's vocabulary, and after any other the five in use."""
    others = _QWEN_OTHERS if len(tokens) == QWEN_BASE_TOKENS else ()
    names = END_OF_TEXT, TURN_START, TURN_END, *others, THINK, THINK_END, *([FIRST_CODE] if codes else [])
    return Vocabulary(tokens, merges, {name: i for i, name in enumerate(names, len(tokens))})

  def bpe(self, origin: Path) -> tokenizers.Tokenizer:
    """Build the tokenizer. It knows none of the added tokens, so whatever it is given stays text."""
    try:
      pairs = [(left, right) for left, right in (merge.split(" ") for merge in self.merges)]
      bpe = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(self.tokens)}, pairs))
    except Exception as error:  # The library raises nothing narrower.
      raise BadInput(f"The tokenizer in {origin} is damaged: {error}. Copy or download it again.") from error
    words = pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated")
    bpe.normalizer, bpe.decoder = normalizers.NFC(), decoders.ByteLevel()
    bpe.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    return bpe


class _BpeModel(msgspec.Struct):
  """The `model` of a tokenizer.json."""

  vocab: dict[str, int]
  merges: list[str | tuple[str, str]]


class _AddedToken(msgspec.Struct):
  """One of the `added_tokens` of a tokenizer.json."""

  id: int
  content: str


class _TokenizerFile(msgspec.Struct):
  """The fields of a tokenizer.json that are read."""

  model: _BpeModel
  added_tokens: list[_AddedToken]


def read_vocabulary(path: Path) -> Vocabulary:
  """Read and validate a tokenizer.json."""
  try:
    file = msgspec.json.decode(path.read_bytes(), type=_TokenizerFile)
  except (OSError, msgspec.DecodeError) as error:
    raise BadInput(f"Cannot read {path}: {error}. Copy or download it again.") from error
  added = {token.content: token.id for token in sorted(file.added_tokens, key=lambda token: token.id)}
  tokens = sorted(file.model.vocab.keys() - added.keys(), key=file.model.vocab.__getitem__)
  if [*map(file.model.vocab.get, tokens), *added.values()] != list(range(len(tokens) + len(added))) or END_OF_TEXT not in added:
    raise BadInput(f"{path} is not in the form of Qwen's tokenizer. Restore the published file.")
  return Vocabulary(tokens, [merge if isinstance(merge, str) else " ".join(merge) for merge in file.model.merges], added)
