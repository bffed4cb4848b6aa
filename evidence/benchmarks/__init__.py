"""Benchmarks of ace-tiny against baselines. One with a PyTorch baseline is a package of this shape:

  __main__.py         the command, which schedules the runs and builds the report (benchmark.py for `ace-tiny bench`)
  ace_tiny_runner.py  a class that times the work in ace-tiny
  NAME_baseline.py    the same work in another implementation
  workload.py         the inputs, where both implementations make them

To add one, start each implementation with `subprocess_proxy.isolated`, time them with `harness.alternate`, build each row with
`harness.compare`, and return the report from a function under `results.measuring_command`.
"""
