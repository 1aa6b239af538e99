"""What a sweep may replace in output_dir."""

import shutil

import pytest

from orchestrator.errors import ConfigError
from orchestrator.results.layout import UNLOGGED_MARKER, OutputLayout, generate_sweep_id


@pytest.fixture
def layout(tmp_path):
    layout = OutputLayout(tmp_path)
    (layout.sweeps_directory / "wandb-run").mkdir(parents=True)
    return layout


def create_sweep_directory(layout):
    (directory := layout.sweeps_directory / generate_sweep_id()).mkdir()
    return directory


@pytest.mark.parametrize(
    ("create_latest", "description"),
    [
        (lambda path: path.write_text("notes"), "a file"),
        (lambda path: path.mkdir(), "a directory"),
        (lambda path: path.symlink_to("checkpoints/9"), "a link to checkpoints/9"),
        (lambda path: path.symlink_to("sweeps/wandb-run"), "a link to sweeps/wandb-run"),
    ],
)
def test_latest_is_not_replaced_when_no_sweep_created_it(layout, create_latest, description):
    create_latest(layout.latest_link)
    inode = layout.latest_link.lstat().st_ino
    with pytest.raises(ConfigError, match=f"got {description}. Move it"):
        layout.set_latest_sweep(create_sweep_directory(layout))
    assert layout.latest_link.lstat().st_ino == inode
    assert layout.find_latest_sweep() is None


def test_latest_is_replaced_when_its_sweep_has_been_removed(layout):
    first, second = create_sweep_directory(layout), create_sweep_directory(layout)
    layout.set_latest_sweep(first)
    shutil.rmtree(first)
    layout.set_latest_sweep(second)
    assert layout.find_latest_sweep() == second


def test_users_directory_is_not_listed_as_an_unlogged_sweep(layout):
    sweep_directory = create_sweep_directory(layout)
    for directory in layout.sweeps_directory.iterdir():
        (directory / UNLOGGED_MARKER).touch()
    assert layout.list_unlogged_sweeps() == [sweep_directory]
