"""The float engine is recommended, with the reason, when INT8 brings no benefit."""

import numpy as np
import pytest

from orchestrator.reporting.summary import describe_recommendation
from orchestrator.results.schema import Run, SweepResults, TrackingInfo
from orchestrator.results.selection import recommend_runs


def make_run(precision, latency, int8_layer_count):
    params = {"model": "net", "backend": "tensorrt", "batch_size": 1}
    metrics = {"agreement": 100, "sqnr_db": 30, "latency_p50_ms": latency}
    metrics |= {"layers_int8": int8_layer_count, "layers_opaque": 0}
    fields = {"within_budget": True, "metrics": metrics, "artifacts": {"predictions": "hits.npz"}}
    return Run(precision, f"net {precision}", "ok", params, precision, **fields)


@pytest.mark.parametrize(
    ("latency", "int8_layer_count", "expected_run_id", "expected_reason"),
    [
        (2.0, 5, "fp16", "INT8 gains nothing"),
        (1.0, 0, "fp16", "no layer"),
        (1.0, 5, "int8", "fastest INT8 engine"),
    ],
)
def test_trial_is_recommended_only_when_it_has_int8_layers_and_is_faster(
    tmp_path, latency, int8_layer_count, expected_run_id, expected_reason
):
    np.savez(tmp_path / "hits.npz", hits=np.ones(4, bool))
    results = SweepResults.create(tmp_path, "", TrackingInfo("", ""))
    results.add_run(make_run("int8", latency, int8_layer_count))
    results.add_run(make_run("fp16", 1.5, 0))
    (recommendation,) = recommend_runs(results)
    assert recommendation.run == expected_run_id
    assert expected_reason in describe_recommendation(recommendation, results)
