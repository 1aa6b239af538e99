"""The command-line arguments that all calibration scripts have in common."""

import argparse
from pathlib import Path


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model_path", type=Path)
    parser.add_argument("list_path", type=Path, help="a TSV file of image paths and labels")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--algorithms", nargs="+", default=["entropy2"])
    parser.add_argument("--sizes", type=int, nargs="+", required=True, help="in ascending order")
    return parser
