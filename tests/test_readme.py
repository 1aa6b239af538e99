import re
import shlex

import pytest
from mlflow import MlflowClient

from tests.conftest import ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_first_command_sweeps_the_demo_and_repeating_it_computes_nothing(orchestrator):
    command = re.search(r"pip install \. && python -m orchestrator (.*)", README)[1]
    first = orchestrator(*shlex.split(command))
    results = first.results
    assert results["format"] == 1
    assert [trial["params"]["calib.algo"] for trial in results["trials"]] == ["entropy2", "minmax"]
    client = MlflowClient(results["mlflow"]["tracking_uri"])
    for trial in results["trials"]:
        assert (trial["status"], trial["within_budget"], trial["reused"]) == ("ok", True, False)
        assert trial["metrics"]["top1"] > 98
        assert trial["metrics"]["layers_int8"] >= 7
        assert trial["metrics"]["speedup"] > 0
        files = [
            first.folder / trial["artifacts"][role] for role in ("engine", "cache", "qdq", "config", "log")
        ]
        logged = client.list_artifacts(results["mlflow"]["runs"][trial["id"]])
        assert {(f.name, f.stat().st_size) for f in files} <= {(f.path, f.file_size) for f in logged}
    assert "Recommended for digits" in first.output

    again = orchestrator(*shlex.split(command)).trials
    assert [(trial["reused"], trial["computed"]) for trial in again] == [(True, [])] * 2
    assert [trial["metrics"] for trial in again] == [trial["metrics"] for trial in results["trials"]]


def test_ci_runs_the_readmes_test_command():
    commands = re.search(r"Run the tests:\s+```sh\n(.*?)\n```", README, re.DOTALL)[1].splitlines()
    assert set(commands) <= set((ROOT / ".ci/run").read_text().splitlines())


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
