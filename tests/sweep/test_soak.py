from benchmarks.soak import SoakBenchmark


def test_small_soak_passes_every_check(tmp_path):
    report = SoakBenchmark(tmp_path, model_count=1, size_count=4, timeout=120).run_sweeps(kill_count=2)
    assert report.metrics["trials stored"] == 14
    assert [name for name, passed in report.checks.items() if not passed] == []
