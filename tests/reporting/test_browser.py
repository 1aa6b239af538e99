"""The HTML report in a real browser: a phone's width, the dark theme, charts and sorting."""

import json
import os
import shutil
import subprocess

import pytest

from orchestrator.reporting.html_report import render_html
from tests.reporting.scenarios import ParsedHtml, conclude_night, make_runs
from tests.results.factories import attach_artifact, make_failed_trial, make_tensor_entry, make_trial

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

PHONE_WIDTH = 375
# Chromium's window has a minimum width, so the report is in a frame.
PAGE = f"""<iframe src="report.html" width="{PHONE_WIDTH}" height="800"></iframe>
<script>onmessage = event => document.body.dataset.state = event.data</script>"""
PROBE = """<script>setTimeout(() => {
  const table = document.querySelector(".charts + details td.status").closest("table");
  const button = [...table.querySelectorAll("button")].find(button => button.textContent === "p50 ms");
  const sortLatencies = () => {
    button.click();
    return [...table.rows].slice(1).map(row => row.cells[button.parentNode.cellIndex].textContent);
  };
  parent.postMessage(JSON.stringify({
    chart_count: document.querySelectorAll(".js-plotly-plot").length,
    has_bars: document.querySelector(".trace.bars") !== null,
    page_width: document.documentElement.scrollWidth,
    status_right: table.querySelector("td.status").getBoundingClientRect().right,
    background: getComputedStyle(document.querySelector("section:not(.alert)")).backgroundColor,
    text_color: getComputedStyle(document.body).color,
    chart_text_color: getComputedStyle(document.querySelector(".ytick text")).fill,
    orders: [sortLatencies(), sortLatencies()],
  }), "*");
}, 3000)</script>"""


@pytest.fixture(scope="module")
def page_state(tmp_path_factory):
    directory = tmp_path_factory.mktemp("browser")
    conclude_night(directory, 1, make_runs())
    name = "net percentile size=512 seed=12 </script><marquee>'\""
    runs = [*make_runs(), make_trial("002", 70, 10.0, algo="mse", name=name), make_failed_trial("003")]
    results = conclude_night(directory, 2, runs)
    attach_artifact(results.directory, runs[1], "tensors", "tensors.json", [make_tensor_entry(name, 1)])
    (directory / "report.html").write_text(render_html(results) + PROBE)
    (directory / "page.html").write_text(PAGE)
    command = [
        "chromium",
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]
    command += ["--disable-background-networking", "--disable-component-update"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={directory / 'profile'}"]
    command += ["--blink-settings=preferredColorScheme=0", "--virtual-time-budget=8000"]  # 0 is dark
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += ["--dump-dom", (directory / "page.html").as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, timeout=180).stdout
    return json.loads(ParsedHtml(output).get_attribute_values("data-state")[0])


def test_browser_draws_every_chart(page_state):
    assert (page_state["chart_count"], page_state["has_bars"]) == (5, True)


def test_status_is_on_a_phones_screen(page_state):
    assert page_state["status_right"] < page_state["page_width"] <= PHONE_WIDTH


def test_page_and_charts_follow_the_dark_theme(page_state):
    assert page_state["background"] == "rgb(26, 32, 39)"
    assert page_state["chart_text_color"] == page_state["text_color"]


def test_table_sorts_by_number_in_both_directions_with_empty_cells_last(page_state):
    assert page_state["orders"] == [["1.00", "2.00", "10.0", ""], ["10.0", "2.00", "1.00", ""]]
