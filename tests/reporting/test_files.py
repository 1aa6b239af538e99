import csv
import io
import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from orchestrator.reporting import charts
from orchestrator.reporting.artifact_readers import find_most_clipped_tensors
from orchestrator.reporting.files import render_csv, render_junit
from orchestrator.reporting.summary import format_method, render_markdown
from orchestrator.results.schema import MetricChange
from tests.reporting.scenarios import ParsedHtml, parse_report
from tests.results.factories import (
    attach_artifact,
    finalize_sweep,
    make_baseline,
    make_failed_trial,
    make_large_results,
    make_results,
    make_tensor_entry,
    make_trial,
)

SPECIAL_NAME = "=1+1 </script><marquee>'\"|*é"


@pytest.fixture
def special_results(tmp_path):
    runs = [
        make_trial("001", 80.5, model=SPECIAL_NAME, notes=[SPECIAL_NAME]),
        make_failed_trial("002", f"{SPECIAL_NAME}\n\x1b[31m\0", model=SPECIAL_NAME),
    ]
    attach_artifact(tmp_path, runs[0], "tensors", "tensors.json", [make_tensor_entry(SPECIAL_NAME, 1)])
    attach_artifact(
        tmp_path,
        runs[0],
        "layers",
        "layers.json",
        [{"name": SPECIAL_NAME, "kind": SPECIAL_NAME, "precision": "int8", "milliseconds": None}],
    )
    attach_artifact(
        tmp_path, runs[1], "log", "log.txt", f"{SPECIAL_NAME}\nfetching https://me:hunter2@127.0.0.1/x"
    )
    return finalize_sweep(make_results(make_baseline(model=SPECIAL_NAME), *runs), tmp_path)


def test_csv_escapes_formulas_but_not_negative_numbers(special_results):
    _, successful_row, failed_row = csv.DictReader(io.StringIO(render_csv(special_results)))
    assert (successful_row["model"], successful_row["drop"], successful_row["recommended"]) == (
        f"'{SPECIAL_NAME}",
        "-0.5",
        "true",
    )
    assert (failed_row["status"], failed_row["top1"]) == ("failed", "")
    assert failed_row["error"].startswith(f"'{SPECIAL_NAME}\n")


def test_junit_is_well_formed_when_an_error_has_control_characters(special_results):
    root = ElementTree.fromstring(render_junit(special_results))
    assert (root.get("tests"), root.get("errors"), root.get("failures")) == ("4", "1", "0")
    assert root.find(".//error").get("message") == f"failed in build: {SPECIAL_NAME}"


@pytest.mark.parametrize(
    ("top1", "regression", "expected_failures"),
    [(80, False, []), (80, True, ["net minmax 001"]), (70, False, ["an INT8 engine is within budget"])],
)
def test_junit_has_failures_only_when_the_exit_status_is_nonzero(top1, regression, expected_failures):
    results = make_results(make_baseline(), make_trial("001", top1), make_trial("002", 3))
    results.changes = [MetricChange("001", "top1", 81, top1, "night-0", regression)]
    cases = ElementTree.fromstring(render_junit(results)).findall(".//testcase[failure]")
    assert [case.get("name") for case in cases] == expected_failures


def test_markdown_escapes_special_characters_in_names(special_results):
    page = ParsedHtml(MarkdownIt().enable("table").render(render_markdown(special_results)))
    tags = [tag for tag, _ in page.elements]
    assert not {"marquee", "em"} & set(tags)
    assert tags.count("td") == 3 * tags.count("th")
    assert f"{SPECIAL_NAME} minmax 001" in page.text


def test_html_escapes_names_and_redacts_credentials(special_results):
    page = parse_report(special_results)
    assert "marquee" not in [tag for tag, _ in page.elements]
    assert f"failed in build: {SPECIAL_NAME}" in page.text
    assert "fetching https://***@" in page.text
    assert not any(
        "<marquee" in str(json.loads(figure)) for figure in page.get_attribute_values("data-figure")
    )


def test_html_of_a_large_sweep_is_complete_and_self_contained(tmp_path):
    results = make_large_results(tmp_path)
    results.changes = [MetricChange("001", "top1", 81.25, 79.5, "night-0", True)]
    page = parse_report(finalize_sweep(results, tmp_path))
    assert not page.get_attribute_values("src")
    assert set(page.get_attribute_values("href")) <= {
        f"#{anchor}" for anchor in page.get_attribute_values("id")
    }
    # Five models at two batch sizes, one of them without latency, and four tensors each.
    assert len(page.get_attribute_values("data-figure")) == 10 + 8 + 5 * 4
    for text in ("81.25 → 79.50", "Segmentation fault", "Equalized 9", "/conv_dw/Conv", "INT8 gains nothing"):
        assert text in page.text


def test_html_is_rendered_when_no_trial_was_scored(tmp_path):
    unscored = make_trial("002", model="other", within_budget=None)
    unscored.metrics = {"engine_size_mb": 1.0}
    page = parse_report(finalize_sweep(make_results(make_failed_trial(), unscored), tmp_path))
    assert "every trial failed" in page.text
    assert "there is no data to score on" in page.text


def test_pareto_front_contains_only_undominated_runs():
    runs = [
        make_baseline(),
        make_trial("001", 79, 1),
        make_trial("002", 78, 1),
        make_trial("003", 79, 1.2),
        make_trial("004", 5, 0.9),
    ]
    assert [run.id for run in charts.compute_pareto_front(runs)] == ["004", "001", "f01"]


def test_accuracy_axis_clamps_a_single_outlier():
    figure = charts.plot_accuracy_by_latency(
        [make_baseline(), make_trial("001"), make_trial("002", 3)], None, {}
    )
    assert figure["layout"]["yaxis"]["range"][0] > 70
    assert figure["data"][-1]["marker"]["symbol"] == ["circle", "triangle-down"]
    assert "top1 3.00" in figure["data"][-1]["text"][1]


def test_tensors_are_ranked_by_maximum_clipping_among_trials_with_the_same_samples(tmp_path):
    runs = [
        make_trial("001"),
        make_trial("002", algo="entropy2"),
        make_trial("003", algo="mse", params={"calib.size": 8}),
    ]
    for run, (clipped_a, clipped_b) in zip(runs, [(0, 0), (1, 2), (9, 0)], strict=True):
        entries = [
            make_tensor_entry("a", clipped_a),
            make_tensor_entry("b", clipped_b),
            make_tensor_entry("float", 50, quantized=False),
        ]
        attach_artifact(tmp_path, run, "tensors", "tensors.json", entries)
    results = make_results(*runs)
    results.directory = tmp_path
    tensors = find_most_clipped_tensors(results, runs[0], runs, format_method)
    assert [(tensor.name, *tensor.entries_by_method) for tensor in tensors] == [
        (name, "minmax", "entropy2") for name in "ba"
    ]
