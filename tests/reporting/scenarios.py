"""Synthetic nights, concluded by the real selection and gates. Their numbers are not measurements."""

from html.parser import HTMLParser

from orchestrator.config.schema import GatesConfig
from orchestrator.reporting.files import REPORT_FILENAME, write_reports
from orchestrator.results.layout import OutputLayout
from orchestrator.results.selection import abort_results, finalize_results
from tests.results.factories import finalize_sweep, make_baseline, make_results, make_trial


class ParsedHtml(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += "" if self.lasttag in ("script", "style") else data

    def get_attribute_values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]


def parse_report(results):
    write_reports(results)
    return ParsedHtml((results.directory / REPORT_FILENAME).read_text("utf-8"))


def make_runs(top1=80.0, latency_ms=1.0):
    return [make_baseline(), make_trial("001", top1, latency_ms)]


def conclude_night(output_directory, day, runs, *, error=None):
    """Save a gated sweep of `runs` that started on `day` of January. With `error`, it failed instead."""
    results = make_results(*runs, sweep_id=f"202501{day:02}-020000-0000")
    results.started, results.gated = f"2025-01-{day:02}T02:00:00+00:00", True
    (directory := OutputLayout(output_directory).sweeps_directory / results.id).mkdir(
        parents=True, exist_ok=True
    )
    finalize_sweep(results, directory)
    if error is None:
        finalize_results(results, GatesConfig(enabled=True), None)
    else:
        abort_results(results, "failed", 2, error)
    results.save()
    return results
