"""The arguments of every command. A command's `handler` is "module:function" within this package."""

import argparse
import re
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from orchestrator.config.schema import DEFAULT_OUTPUT_DIR, NATIVE_ALGORITHMS, ModelConfig, PreprocessConfig
from orchestrator.config.secrets import redact_argument
from orchestrator.config.serialization import PROGRAM
from orchestrator.config.settings import get_default_settings, suggest_name
from orchestrator.errors import ConfigError
from orchestrator.redaction import redact_text

_DEFAULT_COMMAND = ""  # the sweep, for which users type no name
_COMMAND_SUMMARIES = {
    "cache": "show, compare and convert calibration caches",
    "deepstream": "calibrate without a GPU, and print the nvinfer config for DeepStream",
    "accept": "record a sweep's metrics as the gates' new reference",
    "log": "log a finished sweep to MLflow",
    "prune": "shrink the store by age or size",
}


class _RedactingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_text(message))  # the message quotes the arguments


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Parse `arguments`. The result also has `handler`, the command's `parser`, and its `arguments`."""
    first_argument = arguments[0] if arguments else ""
    if first_argument not in _COMMAND_SUMMARIES:
        if first_argument.isalpha() and (hint := suggest_name(first_argument, _COMMAND_SUMMARIES)):
            raise ConfigError(f"'{first_argument}' is neither a command nor key=value.{hint}")
        arguments = [_DEFAULT_COMMAND, *arguments]
    # parse_intermixed_args does not support subparsers, so overrides that follow an option are left over.
    options, remainder = _create_parser().parse_known_args(arguments)
    if "overrides" in options:
        options.overrides += [argument for argument in remainder if not argument.startswith("-")]
        remainder = [argument for argument in remainder if argument.startswith("-") and argument != "--"]
    if remainder:
        options.parser.error(f"unrecognized arguments: {' '.join(map(redact_argument, remainder))}")
    options.arguments = arguments[1:]
    return options


def _create_parser() -> argparse.ArgumentParser:
    root_parser = _RedactingParser(prog=PROGRAM)
    subparsers = root_parser.add_subparsers(required=True)
    for name, add_arguments in {
        _DEFAULT_COMMAND: _add_sweep_arguments,
        "cache": _add_cache_arguments,
        "deepstream": _add_deepstream_arguments,
        "accept": _add_accept_arguments,
        "log": _add_log_arguments,
        "prune": _add_prune_arguments,
    }.items():
        parser = subparsers.add_parser(name, prog=f"{PROGRAM} {name}".strip())
        parser.set_defaults(parser=parser)
        add_arguments(parser)
    return root_parser


def _add_config_arguments(parser: argparse.ArgumentParser, multirun_help: str) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="settings, in Hydra's override grammar"
    )
    parser.add_argument("-m", "--multirun", action="store_true", help=multirun_help)
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", type=Path, help="your own YAML files")
    parser.add_argument("-cn", "--config-name", default="config", help="the root YAML file")


def _add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = get_default_settings(ModelConfig("", preprocess=PreprocessConfig()))
    parser.set_defaults(handler="sweep:run_sweep_command")
    parser.description = (
        "Calibrate, build, measure and log INT8 engines.\n\n"
        f"  {PROGRAM} -m calib.algo=entropy2,minmax\n"
        f"  {PROGRAM} -m model.path=net.onnx model.calib_data=images/ preprocess=imagenet\n"
        f"  {PROGRAM} --config-dir my_conf +sweep=nightly"
    )
    parser.epilog = (
        "other commands, each with its own --help:\n"
        + "".join(f"  {name:<12}{summary}\n" for name, summary in _COMMAND_SUMMARIES.items())
        + "\nconfig groups: model, preprocess, sweep\n\nsettings and their defaults:\n"
        + "".join(f"  {key}={'null' if value in (None, '') else value}\n" for key, value in defaults.items())
    )
    _add_config_arguments(parser, multirun_help="sweep the values listed with commas")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print each trial's resolved config, and exit")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always resolves
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and exit")


def _add_deepstream_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="sweep:run_deepstream_command")
    parser.description = (
        "Calibrate without a GPU, and write the cache, the model and an nvinfer config.\n\n"
        f"  {PROGRAM} deepstream model.path=net.onnx model.calib_data=images/ preprocess=unit \\\n"
        "      calib.algo=minmax,entropy2,mse calib.cache_version=10.3.0"
    )
    _add_config_arguments(parser, multirun_help="implied")


def _add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Work with calibration caches."
    subparsers = parser.add_subparsers(required=True, dest="command")

    show = subparsers.add_parser("show", help="print a cache as a table")
    show.set_defaults(handler="cache:run_show_command")
    show.add_argument("cache", type=Path)

    compare = subparsers.add_parser("compare", help="print how the ranges of two caches differ")
    compare.set_defaults(handler="cache:run_compare_command")
    compare.add_argument("a", type=Path)
    compare.add_argument("b", type=Path)

    convert = subparsers.add_parser("convert", help="rewrite the header for a TensorRT version or calibrator")
    convert.set_defaults(handler="cache:run_convert_command")
    convert.add_argument("cache", type=Path)
    convert.add_argument("-o", "--output", type=Path, required=True, help="the cache to write")
    convert.add_argument("--tensorrt", type=_parse_version, metavar="VERSION", help="such as 8.6.1 or 10.3.0")
    convert.add_argument("--calibrator", choices=NATIVE_ALGORITHMS, help="the one that will read the cache")

    to_qdq = subparsers.add_parser(
        "to-qdq", help="write a cache into its model as Q/DQ nodes, for TensorRT 11"
    )
    to_qdq.set_defaults(handler="cache:run_to_qdq_command")
    to_qdq.add_argument("cache", type=Path)
    to_qdq.add_argument("model", type=Path, help="the FP32 ONNX model that the cache was created for")
    to_qdq.add_argument("-o", "--output", type=Path, required=True, help="the ONNX model to write")
    to_qdq.add_argument("--fp16", action="store_true", help="use FP16 outside the INT8 layers")
    to_qdq.add_argument(
        "--keep-float", action="append", default=[], metavar="PATTERN", help="as model.keep_float in a sweep"
    )


def _add_sweep_directory_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sweep_directory",
        nargs="?",
        type=_parse_directory,
        default=Path(DEFAULT_OUTPUT_DIR),
        metavar="SWEEP_DIRECTORY",
        help="a sweep's directory, or an output_dir for its latest sweep (default: %(default)s)",
    )


def _add_accept_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="maintenance:run_accept_command")
    parser.description = "Record a sweep's metrics as the reference that the gates compare later sweeps with."
    _add_sweep_directory_argument(parser)
    parser.add_argument("--model", action="append", metavar="NAME", help="only this model; may be repeated")


def _add_log_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="maintenance:run_log_command")
    parser.description = "Log a sweep to MLflow. Runs that are already logged are not modified."
    _add_sweep_directory_argument(parser)
    parser.add_argument("--tracking-uri", metavar="URI", help="default: the one in the sweep's results.json")
    parser.add_argument("--experiment", metavar="NAME", help="default: the sweep's own")


def _add_prune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="maintenance:run_prune_command")
    parser.description = (
        "Remove the least recently used entries of the store. A later sweep recomputes those that it needs. "
        "MLflow's runs and the latest sweep are never modified."
    )
    parser.add_argument("output_dir", nargs="?", type=Path, default=Path(DEFAULT_OUTPUT_DIR))
    parser.add_argument(
        "--days", type=_parse_limit, help="remove entries that no sweep has used for this long"
    )
    parser.add_argument("--max-gb", type=_parse_limit, metavar="GB", help="shrink the store to this size")
    parser.add_argument(
        "--sweep-days",
        type=_parse_limit,
        metavar="DAYS",
        help="also remove the runs' files of sweeps older than this, once MLflow confirms that it has them",
    )
    parser.add_argument(
        "--timing-caches",
        action="store_true",
        help="remove TensorRT's timing caches and the stored engines built from them, so that the next sweep "
        "times its tactics again",
    )
    parser.add_argument("--dry-run", action="store_true", help="print what would be removed, and exit")


def _parse_version(text: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+){1,3}", text):
        raise argparse.ArgumentTypeError(f"{text} is not a TensorRT version, such as 8.6.1 or 10.3.0")
    return text


def _parse_directory(text: str) -> Path:
    if "://" in text:  # Path would drop a slash, after which a password would no longer be redacted
        raise argparse.ArgumentTypeError("expected a directory, not a URI")
    return Path(text)


def _parse_limit(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number >= 0, got {text!r}")
