"""Which references of an earlier release are reused."""

import numpy as np
import pytest

from orchestrator.data.records import write_records
from orchestrator.storage.store import Store
from tests.harness import create_runner
from tests.models import save_model_and_data


@pytest.mark.parametrize(
    ("class_output", "output_count", "is_reused"),
    [(0, 1, True), (None, 1, False), (0, 2, False)],
    ids=["classifier", "outputs", "two_heads"],
)
def test_format_1_reference_is_reused_only_for_a_plain_classifier(
    tmp_path, class_output, output_count, is_reused
):
    overrides, output_directory = [*save_model_and_data(tmp_path), "backend=simulate"], tmp_path / "outputs"

    def plan_keys():
        with create_runner(output_directory, *overrides) as runner:
            return {key.kind: key for key in runner.planner.specs}

    def write_format_1_entry(directory):
        write_records(directory / "outputs.bin", [[np.zeros((1, 4))] * output_count])
        return {"task": {"class_output": class_output}, "notes": [], "metrics": {}}

    old_keys = plan_keys()
    Store(output_directory / "store").get_or_create_entry(old_keys["reference"], write_format_1_entry)
    changed_kinds = {kind for kind, key in plan_keys().items() if key != old_keys[kind]}
    assert changed_kinds == (set() if is_reused else {"reference", "baseline", "trial"})
