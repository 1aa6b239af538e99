import io

from orchestrator.reporting.terminal import Terminal
from orchestrator.results.schema import MetricChange
from tests.results.factories import finalize_sweep, make_baseline, make_results, make_trial


def test_print_results_fits_each_run_on_one_line_of_80_columns(tmp_path, monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    model = "[bold]net:smile:"
    run = make_trial(top1=79.25, model=model, name=f"{model} percentile batch_size=1 size=512", reused=True)
    Terminal().print_results(finalize_sweep(make_results(make_baseline(model=model), run), tmp_path))
    output = capsys.readouterr().out
    (line,) = (line for line in output.splitlines() if "79.25" in line)
    assert all(cell in line for cell in ("percentile size=512", "0.75", "2.00x", "11.80", "ok (reused)"))
    assert f"{model} at batch 1 on tensorrt" in output
    assert str(tmp_path / run.artifacts["engine"]) in output


def test_on_sweep_end_prints_the_accept_command_after_a_regression(tmp_path, capsys):
    results = finalize_sweep(make_results(make_baseline(), make_trial()), tmp_path)
    results.changes = [MetricChange("001", "top1", 81, 80, "night-0", True)]
    Terminal().on_sweep_end(results)
    assert capsys.readouterr().out.endswith(f"orchestrator accept {tmp_path}\n")


def test_on_sweep_end_prints_nothing_after_an_interruption(capsys):
    results = make_results(make_trial())
    results.status = "interrupted"
    Terminal().on_sweep_end(results)
    assert not capsys.readouterr().out


def test_progress_of_a_long_step_is_printed_in_a_plain_log(capsys):
    Terminal().on_step_progress("net minmax", "waiting for the CPU lock, held by pid 12")
    assert capsys.readouterr().out.endswith(" net minmax: waiting for the CPU lock, held by pid 12\n")


def test_closed_pipe_neither_raises_nor_exits(tmp_path, monkeypatch):
    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr("sys.stdout", ClosedPipe())
    terminal = Terminal()
    terminal.on_notice("first line")
    terminal.on_sweep_end(finalize_sweep(make_results(make_baseline(), make_trial()), tmp_path))
