"""Downloads networks from the Hugging Face hub, with resuming and checksums. A file that is on disk costs no network call.

`hf_hub_download` is not used: it throws a partial file away when it is interrupted, and it retries an unreachable hub for
minutes. The two calls under it do neither, and only a hub that says it is busy is asked again.
"""

import contextlib
import functools
import hashlib
import logging
import re
from dataclasses import dataclass
from pathlib import Path

import httpx2
import huggingface_hub as hub
import tenacity
from huggingface_hub import errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ace_tiny.checkpoint import official_app, published
from ace_tiny.checkpoint.config import read_config
from ace_tiny.checkpoint.model_choice import TRAINED
from ace_tiny.checkpoint.published import DIT, NAME, PLANNER, SILENCE_FILE, SUFFIX, TEXT, VAE, NetworkKind, file_name, split_name
from ace_tiny.checkpoint.safetensors_reader import ShardIndex
from ace_tiny.checkpoint.weights_cache import is_intact, locked, mark_intact, partial_path, require_space
from ace_tiny.errors import BadInput, Failure, Setting, hint
from ace_tiny.system.files import link, rename, replacing, weights_folder

log = logging.getLogger(__name__)

METADATA_TIMEOUT_S = 5.0  # Fixed, since HF_HUB_ETAG_TIMEOUT is often set to minutes for the sake of other tools.
SHA256_DIGITS = 64
PIN = "revision"  # the file that holds the revision of a repository that is not a published one
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
MAX_TRIES = 7  # The pauses double from 1 s.
MAX_PAUSE_S = 300  # The hub's rate limits last five minutes.
OTHER_MODELS = hint(
  *(" Or give ", Setting("model"), " a folder that holds the checkpoint, "),
  *("or try `", Setting("model", "pocket"), "` (small, needs no download)."),
)
# The weights, and the other files.
FILES = {
  DIT: ("model.safetensors", ("config.json", SILENCE_FILE)),
  VAE: ("diffusion_pytorch_model.safetensors", ("config.json",)),
  TEXT: ("model.safetensors", ("config.json", "tokenizer.json")),
  PLANNER: ("model.safetensors", ("config.json", "tokenizer.json")),
}


class NotOnHub(BadInput):
  """The hub answered, and has no such file."""


@dataclass(frozen=True)
class HubNetwork:
  """One network's files: a folder of a repository, the whole of one that bears its name, or with no name a GGUF file.

  With no revision, the first download pins the repository's newest.
  """

  repo: str
  revision: str | None
  name: str
  weights: str
  others: tuple[str, ...]

  @property
  def root(self) -> Path:
    return weights_folder("hub") / self.repo.replace("/", "--") / (self.revision or "main")

  @property
  def folder(self) -> Path:
    return self.root / self.name

  @property
  def path(self) -> Path:
    return self.folder if self.name else self.root / self.weights

  def is_on_disk(self) -> bool:
    return self.is_downloaded() or self.official_app_folder() is not None

  def is_downloaded(self) -> bool:
    return all(is_intact(self.folder / name) for name in self._files_in(self.folder))

  def official_app_folder(self) -> Path | None:
    """Where the official app has the whole of this network, if it is a published one."""
    named = official_app.named_folders()
    for root in [*named, *official_app.usual_folders()] if self.revision and self.name else []:
      folder = root / self.name
      with contextlib.suppress(OSError, BadInput):  # It may be another user's, or damaged.
        files = self._files_in(folder)
        is_published = root in named or official_app.is_as_downloaded(folder, files)
        if is_published and all(is_intact(folder / name) for name in files):
          return folder
    return None

  def fetch(self) -> Path:
    """Download the files that are missing or damaged, and return `path`. The official app's copy spares the download."""
    if self.is_downloaded():
      return self.path
    if theirs := self.official_app_folder():
      _tell_reuse(theirs.parent)
      return theirs
    with locked(self.root):
      for name in self.others:
        self._fetch_file(name)
      try:
        self._fetch_file(self._index if (self.folder / self._index).exists() else self.weights)
      except NotOnHub:
        if not self.name:
          raise
        self._fetch_file(self._index)
      for name in self._shards(self.folder) if (self.folder / self._index).exists() else ():
        self._fetch_file(name)
    return self.path

  @property
  def _index(self) -> str:
    return f"{self.weights}.index.json"

  def _files_in(self, folder: Path) -> list[str]:
    return [*self.others, *(self._shards(folder) if is_intact(folder / self._index) else [self.weights])]

  def _shards(self, folder: Path) -> list[str]:
    return sorted({Path(name).name for name in read_config(folder / self._index, ShardIndex).weight_map.values()})

  def _fetch_file(self, name: str) -> None:
    path = self.folder / name
    pin = self.root / PIN
    if is_intact(path):
      return
    if damaged := path.exists():
      log.warning("%s is damaged, and is downloaded again.", path)
    remote = name if not self.name or self.repo.endswith(f"/{self.name}") else f"{self.name}/{name}"
    revision = self.revision or (pin.read_text() if is_intact(pin) else None)

    cached = hub.try_to_load_from_cache(self.repo, remote, revision=revision) if revision and not damaged else None
    if isinstance(cached, str):
      path.parent.mkdir(parents=True, exist_ok=True)
      with replacing(path) as scratch:
        link(scratch, Path(cached))
      mark_intact(path)
      return

    metadata = self._metadata(remote, revision)
    path.parent.mkdir(parents=True, exist_ok=True)
    if revision is None:
      with replacing(pin) as scratch:
        scratch.write_text(str(metadata.commit_hash))
      mark_intact(pin)
    _download(hub.hf_hub_url(self.repo, remote, revision=metadata.commit_hash), path, metadata)

  def _metadata(self, remote: str, revision: str | None) -> hub.HfFileMetadata:
    try:
      metadata = _retrying(
        hub.get_hf_file_metadata, hub.hf_hub_url(self.repo, remote, revision=revision), timeout=METADATA_TIMEOUT_S
      )
    except errors.EntryNotFoundError as error:
      raise NotOnHub(
        f"{self.repo} on the hub has no {remote}. Check ",
        Setting("model"),
        ", ",
        Setting("dit"),
        hint(" and ", Setting("planner")),
        ".",
      ) from error
    except errors.HfHubHTTPError as error:
      status = error.response.status_code
      if self.revision is None and isinstance(error, errors.RepositoryNotFoundError):
        raise BadInput(
          Setting("model", self.repo),
          f" is neither a folder nor a repository that the hub shows you (HTTP {status}). "
          "Check its spelling; for a private one, run `hf auth login`.",
        ) from error
      if status in BUSY_STATUSES:
        raise Failure(f"The hub is too busy for {self.repo} (HTTP {status}). Try again later.", OTHER_MODELS) from error
      raise Failure(
        f"The hub refused {self.repo} (HTTP {status}). Check your proxy, HF_TOKEN and HF_ENDPOINT.", OTHER_MODELS
      ) from error
    except (OSError, httpx2.HTTPError) as error:
      raise Failure(f"Cannot reach the hub for {self.repo}: {error}. Check the connection.", OTHER_MODELS) from error
    if not (metadata.commit_hash or "").isalnum():
      raise Failure(f"Something other than the hub answered for {self.repo}. Check the network and HF_ENDPOINT.", OTHER_MODELS)
    return metadata


@functools.cache
def _tell_reuse(folder: Path) -> None:
  log.info("Using the weights that the official app downloaded to %s.", folder)


def _download(url: str, path: Path, metadata: hub.HfFileMetadata) -> None:
  """Resume or start a download, and give the file its name only once it is whole and its checksum is right."""
  partial = partial_path(path)
  with partial.open("ab") as file:
    require_space(path.parent, (metadata.size or 0) - file.tell())
    if file.tell():
      log.info("resuming %s after %.0f MB", path.name, file.tell() / 1e6)

    label = f"{path.parent.name}/{path.name}"
    try:
      _retrying(
        lambda: http_get(
          url, file, resume_size=file.tell(), headers=build_hf_headers(), expected_size=metadata.size, displayed_filename=label
        )
      )
    except (OSError, httpx2.HTTPError) as error:
      raise Failure(f"The download of {path.name} stopped: {error}. Run the command again to resume it.", OTHER_MODELS) from error

  # The hub tags a large file with its SHA-256, and a small one with its git hash.
  if len(metadata.etag or "") == SHA256_DIGITS:
    with partial.open("rb") as file:
      digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != metadata.etag:
      partial.unlink()
      raise Failure(f"{path.name} was damaged on its way from the hub, and has been deleted. Run the command again.")
  rename(partial, path)
  mark_intact(path)


def _is_busy(error: BaseException) -> bool:
  return isinstance(error, errors.HfHubHTTPError) and error.response.status_code in BUSY_STATUSES


def _pause_s(state: tenacity.RetryCallState) -> float:
  error = state.outcome and state.outcome.exception()
  assert isinstance(error, errors.HfHubHTTPError)
  asked = error.response.headers.get("Retry-After", "")
  return min(max(2.0 ** (state.attempt_number - 1), int(asked) if asked.isdecimal() else 0), MAX_PAUSE_S)


_retrying = tenacity.Retrying(
  retry=tenacity.retry_if_exception(_is_busy),
  wait=_pause_s,
  stop=tenacity.stop_after_attempt(MAX_TRIES),
  before_sleep=lambda state: log.info("The hub is busy. Asking again in %.0f s.", state.upcoming_sleep),
  reraise=True,
)


def network(model: str, kind: NetworkKind, wanted: str, dit: str) -> HubNetwork:
  """Where on the hub a network of `model` is. `dit` is the chosen DiT, whose file type the text encoder and planner follow."""
  name, file_type = split_name(wanted or kind.default)
  known = {name.lower(): name for name in published.names(kind.prefix)}
  name = known.get(kind.full_name(name).lower(), name if wanted.lower().endswith(SUFFIX) else kind.full_name(name))
  if official := published.repository(model):
    if kind == DIT and official != TRAINED:
      name = official.partition("/")[2]
    if name not in known.values():
      raise kind.not_among(wanted, TRAINED, list(known.values()))
    if name in published.VARIANT_REVISIONS:
      return HubNetwork(f"{published.OWNER}/{name}", published.VARIANT_REVISIONS[name], name, *FILES[kind])
    return HubNetwork(TRAINED, published.TRAINED_REVISION, name, *FILES[kind])
  if not re.fullmatch(NAME, name, re.ASCII):
    raise BadInput(kind.mention(wanted), f" is no name that {model} could hold. Give one such as {kind.default}.")
  if "gguf" not in model.lower():
    return HubNetwork(model, None, name, *FILES[kind])
  usual = "BF16" if kind == VAE or split_name(dit)[1] == "BF16" else "Q8_0"
  return HubNetwork(model, None, "", file_name(name, file_type or usual), ())
