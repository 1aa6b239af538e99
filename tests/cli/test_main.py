import subprocess
import sys

import pytest

from orchestrator.cli.parser import parse_arguments


def test_invalid_setting_exits_with_status_2_before_any_work(cli):
    result = cli.run_command("-m", "calib.algo=minmax,banana", expected_status=2)
    assert result.output.startswith("error: calib.algo=banana")
    assert result.output.count("\n") == 1
    assert not cli.output_dir.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prun"], "Did you mean prune?"),
        (["accept"], "there is no results.json"),
        (["calib.percentile=0.9999"], "write 99.99"),
        (["min_agreement=0.95"], "write 95"),
        (["model.batch_size=8"], "Did you mean batch_size (at the top level) or calib.batch_size?"),
        (["-m", "calib.algo=minmax,", "mse"], "no space after a comma"),
        (["model.path=timm/resnet18.a1_in1k", "model.calib_data=."], "timm: or transformers:"),
    ],
)
def test_common_usage_error_is_explained(cli, arguments, message):
    assert message in cli.run_command(*arguments, expected_status=2).output


@pytest.mark.parametrize("command", [[], ["deepstream"]])
@pytest.mark.parametrize(
    "line", ["a=1 -m b=2 -cn root c=3", "-m -cn root a=1 b=2 c=3", "a=1 -m -cn root -- b=2 c=3"]
)
def test_overrides_keep_their_order_around_options(command, line):
    options = parse_arguments([*command, *line.split()])
    assert (options.overrides, options.multirun, options.config_name) == (["a=1", "b=2", "c=3"], True, "root")
    assert options.arguments == line.split()


@pytest.mark.parametrize(
    "command", [[], ["cache"], ["cache", "to-qdq"], ["deepstream"], ["accept"], ["log"], ["prune"]]
)
def test_help_shows_usage_of_selected_command(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments([*command, "--help"])
    assert capsys.readouterr().out.startswith(" ".join(["usage: python -m orchestrator", *command, "[-h]"]))


@pytest.mark.parametrize("arguments", [["a=1", "--unknown"], ["accept", "first", "second"]])
def test_unrecognized_argument_exits_with_status_2(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(arguments)
    assert f"unrecognized arguments: {arguments[-1]}" in capsys.readouterr().err


def test_argument_parsing_imports_no_large_library(cli):
    code = "import sys, orchestrator.cli.main as cli; cli.parse_arguments([]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], env=cli.env, text=True).split()
    assert not {"hydra", "numpy", "omegaconf", "onnx", "rich"}.intersection(modules)
