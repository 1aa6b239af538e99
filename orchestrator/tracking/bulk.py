"""Bulk writes of runs to MLflow's SQLite database, through MLflow's own table definitions.

MLflow's client spends about 20 ms and four transactions on each run. These functions write the same rows for
many runs in one transaction. A test compares their rows with the client's. Only the writer subprocess imports
this module, and it uses it only on the schemas in `database.TESTED_SCHEMA_REVISIONS`.
"""

import math
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow.store.tracking.dbmodels.models import SqlLatestMetric, SqlMetric, SqlParam, SqlRun, SqlTag
from sqlalchemy import Connection, Engine, bindparam, insert, update

from orchestrator.tracking.run_record import RunRecord


def insert_runs(
    engine: Engine, experiment_id: str, artifact_root: Path, records: Sequence[RunRecord]
) -> list[tuple[str, str]]:
    """Insert a RUNNING run for each of `records`, or none on failure. Returns their ids and artifact URIs."""
    start_time_ms = int(1000 * time.time())
    runs: list[dict[str, Any]] = []
    tags, params, metrics = [], [], []
    for index, record in enumerate(records):
        run_id = uuid.uuid4().hex
        runs.append(
            {
                "run_uuid": run_id,
                "name": record.name,
                "experiment_id": int(experiment_id),
                "artifact_uri": (artifact_root / run_id / "artifacts").as_uri(),
                "start_time": start_time_ms - len(records) + index,  # the dashboard sorts by this
                "status": "RUNNING",
                "lifecycle_stage": "active",
                "user_id": "unknown",
                "source_type": "UNKNOWN",
                "source_name": "",
                "source_version": "",
                "entry_point_name": "",
            }
        )
        tags += _to_rows(run_id, record.tags | {"mlflow.runName": record.name})
        params += _to_rows(run_id, record.params)
        metrics += [
            {
                "run_uuid": run_id,
                "key": key,
                "value": _to_finite(value),
                "is_nan": math.isnan(value),
                "timestamp": record.timestamp_ms,
                "step": 0,
            }
            for key, value in record.metrics.items()
        ]
    with engine.begin() as connection:
        for table, rows in (
            (SqlRun, runs),
            (SqlTag, tags),
            (SqlParam, params),
            (SqlMetric, metrics),
            (SqlLatestMetric, metrics),
        ):
            _execute_many(connection, insert(table), rows)
    return [(run["run_uuid"], run["artifact_uri"]) for run in runs]


def end_runs(engine: Engine, statuses: Mapping[str, str]) -> None:
    """Set the status and the end time of the runs whose ids are the keys of `statuses`."""
    statement = (
        update(SqlRun)
        .where(SqlRun.run_uuid == bindparam("id"))
        .values(status=bindparam("new_status"), end_time=int(1000 * time.time()))
    )
    with engine.begin() as connection:
        _execute_many(
            connection, statement, [{"id": id_, "new_status": new} for id_, new in statuses.items()]
        )


def set_tags(engine: Engine, tags_by_run: Mapping[str, Mapping[str, str]]) -> None:
    """Add or replace tags of the runs whose ids are the keys of `tags_by_run`."""
    rows = [row for run_id, tags in tags_by_run.items() for row in _to_rows(run_id, tags)]
    with engine.begin() as connection:
        _execute_many(connection, insert(SqlTag).prefix_with("OR REPLACE"), rows)


def _execute_many(connection: Connection, statement: Any, rows: list[dict[str, Any]]) -> None:
    if rows:  # without parameters, the statement would run once with the columns' defaults
        connection.execute(statement, rows)


def _to_rows(run_id: str, values: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"run_uuid": run_id, "key": key, "value": value} for key, value in values.items()]


def _to_finite(value: float) -> float:
    """Encode NaN and infinities as MLflow does."""
    return 0.0 if math.isnan(value) else max(-sys.float_info.max, min(value, sys.float_info.max))
