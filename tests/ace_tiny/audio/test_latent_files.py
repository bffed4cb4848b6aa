import struct

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from ace_tiny.audio.latent_files import latent_bytes, read_latents, write_latents
from ace_tiny.errors import BadInput, Failure, TooLong

FORMATS = ["vae", "nac8", "nac4", "safetensors"]
LATENTS = np.random.default_rng(0).standard_normal((5, 64), np.float32)


def frames(*starts):
  return np.array([[*start, *[0] * (64 - len(start))] for start in starts], np.float32)


def test_nac8_byte_by_byte():
  # The scale is 254 / 127 = 2, which is 0x4000 as a float16. Halves round away from zero.
  want = b"NAC8\2\0\0\0" + b"\0\x40" + struct.pack("5b", -127, 1, -1, 3, 0) + bytes(59) + bytes(66)
  assert latent_bytes(frames([-254, 1, -1, 5, 0.99999994], []), "nac8") == want
  assert np.array_equal(read_latents(want), frames([-254, 2, -2, 6, 0], []))


def test_nac4_byte_by_byte():
  want = b"NAC4\1\0\0\0" + b"\0\x38" + bytes([0x97, 0x3F]) + bytes(30)  # a scale of 0.5; 7, -7; -1, 3
  assert latent_bytes(frames([3.5, -3.5, -0.25, 1.25]), "nac4") == want
  assert np.array_equal(read_latents(want), frames([3.5, -3.5, -0.5, 1.5]))
  assert read_latents(b"NAC4\1\0\0\0\0\x3c" + b"\x88" * 32).tolist() == [[-8] * 64]


def test_steps_come_from_the_scale_before_it_is_rounded():
  # 1 / 127 as a float16 is 1 in 16,000 smaller, by which 100.497 steps would be 100.503.
  assert latent_bytes(frames([1, 100.497 / 127]), "nac8")[11] == 100


@pytest.mark.parametrize(("name", "steps"), [("a.vae", None), ("a.LATENT", None), ("a.nac8", 127), ("a.nac4", 7), ("a.st", None)])
def test_a_file_gives_back_what_was_written_whatever_it_is_renamed_to(tmp_path, name, steps):
  write_latents(LATENTS, tmp_path / name)
  error = np.abs(read_latents((tmp_path / name).rename(tmp_path / "other.nac4")) - LATENTS).max(axis=1)
  assert (error <= (0.57 * np.abs(LATENTS).max(axis=1) / steps if steps else 0)).all()


def test_other_programs_read_the_plain_formats():
  assert latent_bytes(LATENTS, "vae") == struct.pack("<320f", *LATENTS.ravel())
  assert np.array_equal(safetensors.numpy.load(latent_bytes(LATENTS, "safetensors"))["latents"], LATENTS)


@pytest.mark.parametrize(
  ("data", "cause"),
  [
    (b"", "no frames"),
    (b"NAC8\0\0\0\0", "no frames"),
    (b"NAC4\1", "cut short"),
    (b"NAC8\xff\xff\xff\xff" + bytes(66), "counts 4294967295 frames"),
    (b"NAC8\1\0\0\0" + bytes(67), "take 74 bytes, and it has 75"),
    (b"NAC8\1\0\0\0\0\x7c" + bytes(64), "not finite"),
    (bytes(300), "not whole frames"),
    (b"lyrics, not latents, yet 256 B. " * 8, "out of range"),
    (safetensors.numpy.save({"latents": LATENTS.T.copy()}), "of shape"),
    (safetensors.numpy.save({"latents": LATENTS})[:-1], "as latents"),
  ],
  ids=range(10),
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
  with pytest.raises(BadInput, match=cause):
    read_latents(data)


@pytest.mark.parametrize("format", FORMATS)
def test_the_limit_is_in_frames(format):
  assert len(read_latents(latent_bytes(LATENTS, format), max_frames=5)) == 5
  with pytest.raises(TooLong):
    read_latents(latent_bytes(LATENTS, format), max_frames=4)


def test_a_huge_file_is_refused_unread(tmp_path):
  with (tmp_path / "huge.vae").open("wb") as file:
    file.truncate(1 << 36)
  with pytest.raises(TooLong, match="limit of 600 s"):
    read_latents(tmp_path / "huge.vae")


def test_latents_that_are_not_finite_are_never_written(tmp_path):
  with pytest.raises(Failure, match="not finite"):
    write_latents(frames([np.nan]), tmp_path / "a.nac8")
  assert not list(tmp_path.iterdir())


@settings(max_examples=300)
@given(st.sampled_from(FORMATS), st.integers(0, 140), st.integers(0, 4), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused(format, at, removed, added):
  data = latent_bytes(LATENTS, format)
  try:
    latents = read_latents(data[:at] + added + data[at + removed :])
  except BadInput:
    return
  assert latents.shape == (5, 64) and latents.dtype == np.float32 and np.isfinite(latents).all()
