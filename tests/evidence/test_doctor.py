from ace_tiny.kernels import memory


def checks(result):
  return {check["name"]: check for check in result.report["checks"]}


def test_a_working_machine_passes_with_or_without_a_speaker(command):
  result = command("doctor", "--model", "miniature")
  found = {name: check["status"] for name, check in checks(result).items()}
  assert result.code == 0 and found.pop("audio") in ("ok", "warning")
  assert found == dict.fromkeys(("machine", "cache", "compiler", "device", "kernels", "weights", "memory", "speed"), "ok")


def test_a_memory_shortfall_is_told_before_the_weights_are_made(command, monkeypatch):
  monkeypatch.setattr("evidence.doctor.is_on_disk", lambda choice: False)
  monkeypatch.setattr("evidence.doctor.shutil.disk_usage", lambda folder: type("Disk", (), {"free": 10**11}))
  monkeypatch.setattr(memory, "free_bytes", lambda: 2 * 10**9)
  result = command("doctor", "--model", "seeded")
  assert result.code == 1 and "6.3 GB" in checks(result)["weights"]["detail"]
  assert "needs 3.2 GB" in checks(result)["memory"]["detail"]


def test_each_fault_is_told_once_with_its_cure(command, monkeypatch, tmp_path):
  (tmp_path / "file").touch()
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path / "file"))
  result = command("doctor", "--model", "miniature")
  assert [name for name, check in checks(result).items() if check["status"] == "failed"] == ["cache"]
  assert "ACE_TINY_CACHE" in checks(result)["cache"]["detail"] and checks(result)["memory"]["status"] == "not run"


def test_stable_audio_is_named_only_where_it_keeps_up_and_ace_step_does_not(command, monkeypatch):
  monkeypatch.setattr("evidence.doctor.predicted_rtf", lambda *_, **__: 1.6)

  def speed(sa3_rtf, *flags):
    monkeypatch.setattr("ace_tiny.engine.sa3.speed.predicted_rtf", lambda *_, **__: sa3_rtf)
    return checks(command("doctor", "--model", "miniature", "--kernels", "tuned", *flags))["speed"]

  assert "at 0.4 s for each second of music: try `ace-tiny play --composer sa3`" in speed(0.4)["detail"]
  assert "sa3" not in speed(1.1)["detail"]
  assert speed(0.4, "--composer", "sa3")["status"] == "ok"
