"""Every output of a sweep states the same conclusions. All results here are synthetic."""

import csv
import errno
import io
import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from orchestrator.data.summary import DataSummary
from orchestrator.reporting import charts, files, history, summary
from orchestrator.reporting.terminal import Terminal
from orchestrator.results.schema import SweepResults
from orchestrator.tracking.records import create_run_record, create_sweep_record
from tests.reporting.scenarios import ParsedHtml, conclude_night, make_runs, parse_report
from tests.results.factories import (
    attach_artifact,
    make_baseline,
    make_counted_trial,
    make_failed_trial,
    make_results,
    make_tensor_entry,
    make_trial,
)

RANKING = [
    {"name": name, "operator": "Conv", "sqnr_db": 9.0, "noise_percent": percent, "multiply_adds_percent": 1}
    for name, percent in [("/stem/Conv", 39.0), ("/dw/Conv", 20.0)]
]


@pytest.fixture
def render_outputs(capsys):
    def render(results):
        """Return the text of each output, without its markup."""
        Terminal().on_sweep_end(results)
        records = [create_sweep_record(results), *(create_run_record(run, results) for run in results.runs)]
        tags = "\n".join(value for record in records for value in record.tags.values())
        junit = ElementTree.fromstring(files.render_junit(results))
        outputs = {
            "terminal": capsys.readouterr().out,
            "markdown": ParsedHtml(MarkdownIt().render(summary.render_markdown(results))).text,
            "html": parse_report(results).text,
            "junit": " ".join(junit.itertext()),
            "csv": files.render_csv(results),
            "mlflow": tags.replace("\\", ""),
        }
        return {name: " ".join(text.split()).lower() for name, text in outputs.items()}

    return render


def list_omitting_outputs(outputs, text):
    return [name for name, output in outputs.items() if text.lower() not in output]


def list_figures(page):
    return [json.loads(figure) for figure in page.get_attribute_values("data-figure")]


def test_every_output_has_the_recommendation_with_its_reason_budget_and_interval(tmp_path, render_outputs):
    results = conclude_night(tmp_path, 1, make_runs(79.75))
    results.data = [DataSummary("net", "model.eval_data", "eval.csv", 1000, 1000, label_source="column 'y'")]
    outputs = render_outputs(results)
    for text in (results.recommendations[0].reason, "max_drop=1", results.trials[0].budget.reason):
        assert list_omitting_outputs(outputs, text) == []
    assert list_omitting_outputs(outputs, results.data[0].describe()) == ["csv"]
    assert {"terminal", "markdown", "html"}.isdisjoint(list_omitting_outputs(outputs, "-0.2 to 0.7"))


def test_every_output_marks_a_regressed_engine_and_none_recommends_it(tmp_path, render_outputs):
    conclude_night(tmp_path, 1, make_runs())
    results = conclude_night(tmp_path, 2, make_runs(latency_ms=1.5))
    assert list_omitting_outputs(render_outputs(results), "latency went from 1 ms to 1.5 ms") == []
    page = parse_report(results)
    assert "recommendation withheld" in page.get_attribute_values("class")
    assert "Recommended:" not in page.text
    row = list(csv.DictReader(io.StringIO(files.render_csv(results))))[1]
    assert (row["verdict"], row["recommended"], row["budget_status"]) == ("regressed", "false", "within")


def test_every_output_says_that_too_few_samples_are_inconclusive(tmp_path, render_outputs):
    results = conclude_night(tmp_path, 1, [make_counted_trial("001", 5, 0, baseline=None)])
    outputs = render_outputs(results)
    for text in ("inconclusive", "min_agreement=95", results.trials[0].budget.reason):
        assert list_omitting_outputs(outputs, text) == []
    assert ElementTree.fromstring(files.render_junit(results)).get("failures") == "1"


def test_findings_over_seeds_are_in_every_output_for_people(tmp_path, render_outputs):
    trials = [
        make_trial(f"00{seed}", 80 - seed / 5, params={"calib.seed": seed}, swept=["calib.seed"])
        for seed in (1, 2, 3)
    ]
    results = conclude_night(tmp_path, 1, [make_baseline(), *trials])
    outputs = render_outputs(results)
    assert results.findings[0].conclusions
    for conclusion in results.findings[0].conclusions:
        assert list_omitting_outputs(outputs, conclusion) == ["csv"]
    assert "over seeds: drop" in outputs["html"]


def test_layers_are_ranked_before_clipped_tensors_when_nothing_is_within_budget(tmp_path, render_outputs):
    trial = make_trial("001", 40, params={"repair": "never"})
    directory = tmp_path / "sweeps/20250101-020000-0000"
    attach_artifact(directory, trial, "ranking", "ranking.json", RANKING)
    attach_artifact(directory, trial, "tensors", "tensors.json", [make_tensor_entry("harmless", 3)])
    outputs = render_outputs(conclude_night(tmp_path, 1, [make_baseline(), trial]))
    for text in ("/stem/Conv", "repair=auto"):
        assert list_omitting_outputs(outputs, text) == ["csv"]
    assert outputs["html"].index("/stem/conv (39%)") < outputs["html"].index("harmless")


def test_failed_night_is_reported_with_its_error(tmp_path, render_outputs):
    results = conclude_night(tmp_path, 1, [], error="There is no model <net>.onnx.")
    outputs = render_outputs(results)
    # The command line prints the error itself, and the CSV has no rows.
    assert list_omitting_outputs(outputs, results.error) == ["terminal", "csv"]
    assert "the sweep failed (exit status 2)" in outputs["html"]
    assert ElementTree.fromstring(files.render_junit(results)).get("errors") == "1"


def test_report_plots_each_night_by_date_and_reads_each_once(tmp_path, monkeypatch):
    for day in (1, 2, 5):
        conclude_night(tmp_path, day, make_runs(80 - day / 10))
    conclude_night(tmp_path, 3, [], error="There is no model.")
    (tmp_path / "sweeps/0-unreadable").mkdir()
    results = conclude_night(tmp_path, 4, make_runs(latency_ms=1.5))
    loaded_names, load = [], SweepResults.load
    monkeypatch.setattr(SweepResults, "load", lambda path: loaded_names.append(path.name) or load(path))
    figures = list_figures(parse_report(results))
    accuracy, latency = (figure for figure in figures if figure["layout"]["xaxis"].get("type") == "date")
    assert accuracy["data"][0]["x"] == [f"2025-01-0{day}T02:00:00" for day in (1, 2, 4)]
    assert (accuracy["data"][0]["y"], latency["data"][0]["y"]) == ([79.9, 79.8, 80], [1, 1, 1.5])
    assert latency["data"][0]["marker"]["symbol"] == ["circle", "circle", "x"]
    assert [shape["x0"] for shape in accuracy["layout"]["shapes"]] == ["2025-01-03T02:00:00"]
    assert len(loaded_names) == len(set(loaded_names)) == 4


def test_history_omits_latencies_of_another_device(tmp_path):
    conclude_night(tmp_path, 1, [make_trial(device="GPU B", baseline=None)])
    results = conclude_night(tmp_path, 2, [make_trial(baseline=None)])
    points = history.load_history(results).points[results.trials[0].group]
    assert charts.plot_history(points, [], latency=False) is not None
    assert charts.plot_history(points, [], latency=True) is None


def test_size_chart_separates_swept_percentiles_and_omits_a_given_cache():
    swept = ["calib.cache", "calib.percentile"]
    runs = [
        make_trial(f"00{index}", algo="percentile", params={"calib.percentile": value}, swept=swept)
        for index, value in enumerate([99.9, 99.99])
    ]
    runs.append(make_trial("003", params={"calib.cache": "/old/a.cache", "calib.size": 512}, swept=swept))
    figure = charts.plot_accuracy_by_size(runs, charts.assign_method_colors(runs))
    markers = {trace["name"]: trace["marker"]["color"] for trace in figure["data"] if "marker" in trace}
    assert list(markers) == ["percentile 99.9", "percentile 99.99"]
    assert len(set(markers.values())) == 2
    assert figure["layout"]["xaxis"]["ticktext"] == ["128"]
    assert [(shape["name"], "label" in shape) for shape in figure["layout"]["shapes"]] == [
        ("float model", False),
        ("budget", False),
    ]


def test_chart_of_an_error_rate_has_the_better_runs_on_top():
    def make_ctc_trial(run_id, cer, latency_ms):
        return make_trial(run_id, None, latency_ms, metrics={"cer": cer, "cer_float": 4.0, "drop": cer - 4})

    runs = [make_ctc_trial("001", 4.5, 1), make_ctc_trial("002", 4.2, 2), make_ctc_trial("003", 4.8, 3)]
    assert [run.id for run in charts.compute_pareto_front(runs)] == ["001", "002"]
    layout = charts.plot_accuracy_by_latency(runs, None, {})["layout"]
    assert [shape["y0"] for shape in layout["shapes"]] == [4, 5]
    assert layout["yaxis"]["range"][0] > layout["yaxis"]["range"][1]


def test_shared_failure_names_every_model():
    results = make_results(*(make_failed_trial(f"00{n}", model=model) for n, model in enumerate("aabc")))
    ((message, _),) = summary.list_failures(results)
    assert message.startswith("4 runs of a, b and c failed in build")


def test_report_of_a_tensorrt_trial_has_its_layers_and_speed_up(tmp_path):
    runs = make_runs()
    layers = [
        {"name": "conv1 + relu1", "kind": "CaskConvolution", "precision": "int8", "milliseconds": 0.0123},
        {"name": "{ForeignNode[...]}", "kind": "Myelin", "precision": "unknown", "milliseconds": None},
    ]
    attach_artifact(tmp_path / "sweeps/20250101-020000-0000", runs[1], "layers", "layers.json", layers)
    text = parse_report(conclude_night(tmp_path, 1, runs)).text
    for expected_text in ("on tensorrt", "2.00x", "speed-up over FP16", "2 of 3 in INT8", "0.0123", "Myelin"):
        assert expected_text in text


@pytest.mark.parametrize(
    ("metrics", "expected_texts"),
    [
        ({}, ["97.0%", "box agreement with float", "min_agreement=95", "96.0 to 98.0"]),
        (
            {"map": 36.5, "map_float": 37.0, "drop": 0.5, "drop_low": 0.2, "drop_high": 0.8},
            ["36.50%", "mAP; float 37.00%", "max_drop=1", "0.2 to 0.8"],
        ),
    ],
)
def test_report_of_a_detector_uses_its_own_metrics(tmp_path, metrics, expected_texts):
    box_metrics = {"box_agreement": 97.0, "box_agreement_low": 96.0, "box_agreement_high": 98.0}
    trial = make_trial("001", None, metrics=box_metrics | metrics, baseline=None)
    del trial.metrics["agreement"]
    page = parse_report(conclude_night(tmp_path, 1, [trial]))
    assert [text for text in expected_texts if text not in page.text] == []
    assert "recommendation trial" in page.get_attribute_values("class")


def test_report_of_a_repaired_trial_recommends_it_and_ranks_the_original_layers(tmp_path):
    trial = make_trial("002", 79.8, 1.2, algo="repaired", repaired=True, notes=["Equalized 9 layers."])
    attach_artifact(tmp_path / "sweeps/20250101-020000-0000", trial, "ranking", "ranking.json", RANKING)
    text = parse_report(conclude_night(tmp_path, 1, [*make_runs(40), trial])).text
    for expected_text in ("Recommended: repaired", "before repair", "39.0%", "Equalized 9", "over budget"):
        assert expected_text in text


def test_write_reports_writes_the_other_files_when_one_does_not_fit(tmp_path, monkeypatch):
    def write_unless_markdown(path, content, write=files.write_atomically):
        if path.suffix == ".md":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    results = conclude_night(tmp_path, 1, make_runs())
    monkeypatch.setattr(files, "write_atomically", write_unless_markdown)
    with pytest.raises(OSError, match="No space"):
        files.write_reports(results)
    assert (results.directory / "junit.xml").exists()
