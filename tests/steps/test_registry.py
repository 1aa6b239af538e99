"""Store keys: compatibility with store format 1, and the effect of revisions."""

import io
import json
import pkgutil
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from orchestrator.steps.context import StepContext
from orchestrator.steps.messages import StepRequest
from orchestrator.steps.registry import STAGES, STEPS, StageDefinition, compute_key, compute_step_key
from orchestrator.steps.specs import ProbeSpec, StepSpec
from orchestrator.storage.store import MANIFEST_FILE, Manifest, StoreEntry
from tests.steps import key_cases

# Recorded by passing key_cases through the steps of commit 5eceef6. Never record it again from newer code.
# After incrementing a revision, keep its format 1 value here, so that the rest of each key is still tested.
FORMAT_1_KEYS = json.loads(Path(__file__).with_name("format_1_keys.json").read_text())
FORMAT_1_REVISIONS = {
    "convert": 2, "prepare": 2, "index": 2, "load": 2, "reference": 2, "observe": 1, "repair": 4,
    "baseline": 1, "trial": 1, "decode": 2, "quantize": 3, "rank": 3, "tactics": 2, "template": 2, "build": 2,
    "evaluate": 1, "time": 2,
}  # fmt: skip


class TracingContext(StepContext):
    """Runs a step against fixed entries and a stub backend, and records the key of each stage."""

    def __init__(self, kind, directory, input_paths):
        request = StepRequest(kind, kind, [], {}, [], str(directory), str(directory / "log"), 60)
        super().__init__(request, io.BytesIO(), str(directory))
        self._directory, self._input_paths = directory, input_paths
        self.keys = {}

    def get_entry(self, key):
        directory = self._directory / key.kind
        return StoreEntry(
            directory, msgspec.json.decode((directory / MANIFEST_FILE).read_bytes(), type=Manifest)
        )

    def resolve_path(self, content):
        return self._input_paths[content.digest]

    def run_cached_stage(self, key, compute_entry):
        self.keys[key.kind] = key.key
        if key.kind in (self.request.kind, "build"):  # these compute further keys
            compute_entry(Path(tempfile.mkdtemp(dir=self._directory)))
        return self.get_entry(key) if key.kind in key_cases.ENTRIES else None

    def open_backend(self, config, plugins):
        def build_engine(request, output_directory, group):
            if group is not None:
                self.keys |= {key.kind: key.key for key in (group.tactics_key, group.template_key)}
                self.keys["timing_cache"] = group.timing_cache_key

        return SimpleNamespace(build_engine=build_engine)


@pytest.fixture(scope="module")
def trace_cases(tmp_path_factory):
    """A function that returns each case's spec, and each case's keys by kind, at the current revisions."""
    directory = tmp_path_factory.mktemp("entries")
    input_paths = key_cases.write_fixtures(directory)
    (directory / "log").touch()

    def trace_all_cases():
        specs, keys = {}, {}

        def add_spec(name, kind, serialized_spec):
            spec = specs[name] = key_cases.fill_defaults(
                msgspec.convert(serialized_spec, STEPS[kind].spec_type)
            )
            key, context = compute_step_key(spec), TracingContext(kind, directory, input_paths)
            if key_cases.has_traceable_stages(name):
                pkgutil.resolve_name(f"orchestrator.steps.{STEPS[kind].function}")(context, spec)
            keys[name] = {kind: key.key} | context.keys
            return msgspec.to_builtins(key)

        key_cases.add_specs(add_spec)
        return specs, keys

    return trace_all_cases


def set_revision(monkeypatch, kind, revision):
    registry = STEPS if kind in STEPS else STAGES
    monkeypatch.setitem(registry, kind, replace(registry[kind], revision=revision))


def test_keys_equal_those_of_store_format_1_at_its_revisions(trace_cases, monkeypatch):
    for kind, revision in FORMAT_1_REVISIONS.items():
        set_revision(monkeypatch, kind, revision)
    keys = trace_cases()[1]
    del keys["inspect"]  # a later step, which enters no other key
    assert keys == FORMAT_1_KEYS


def test_cases_cover_every_stored_step_and_stage(trace_cases):
    traced_kinds = {kind for keys in trace_cases()[1].values() for kind in keys}
    assert traced_kinds == {*STEPS, *STAGES, "timing_cache"} - {ProbeSpec.kind}


@pytest.mark.parametrize("kind", [kind for kind in (*STEPS, *STAGES) if kind != ProbeSpec.kind])
def test_incrementing_revision_changes_exactly_the_dependent_step_keys(trace_cases, monkeypatch, kind):
    specs, old_keys = trace_cases()
    set_revision(monkeypatch, kind, (STEPS | STAGES)[kind].revision + 1)
    _, new_keys = trace_cases()

    # The expectation comes from the stages that the steps really ran, not from their declarations.
    running_kinds = {spec.kind for name, spec in specs.items() if kind in old_keys[name]}
    invalidated_keys = set()
    for name, spec in specs.items():
        is_dependent = spec.kind in running_kinds or any(
            key.key in invalidated_keys for key in spec.dependencies
        )
        assert (new_keys[name][spec.kind] != old_keys[name][spec.kind]) == is_dependent, name
        if is_dependent:
            invalidated_keys.add(old_keys[name][spec.kind])
        if kind in old_keys[name]:
            assert new_keys[name][kind] != old_keys[name][kind], name
    assert invalidated_keys


@pytest.mark.parametrize(
    ("kind", "expected_kinds"),
    [
        ("tactics", {"tactics", "template", "build", "trial"}),
        ("template", {"template", "build", "trial"}),
        ("decode", {"evaluate", "time", "trial"}),
        ("reference", {"evaluate", "trial"}),
        ("time", {"time", "trial"}),
    ],
)
def test_incrementing_revision_changes_the_dependent_stage_keys(
    trace_cases, monkeypatch, kind, expected_kinds
):
    old_keys = trace_cases()[1]["trial tensorrt"]
    set_revision(monkeypatch, kind, (STEPS | STAGES)[kind].revision + 1)
    new_keys = trace_cases()[1]["trial tensorrt"]
    assert {name for name in old_keys if new_keys[name] != old_keys[name]} == expected_kinds


def test_stage_added_after_format_1_enters_key_at_its_first_revision(monkeypatch):
    old_key = compute_key("prepare")
    monkeypatch.setitem(STAGES, "simplify", StageDefinition(revision=1))
    monkeypatch.setitem(STEPS, "prepare", replace(STEPS["prepare"], stages=("simplify",)))
    assert compute_key("prepare") != old_key


def test_every_spec_type_has_a_step_function():
    assert {step.spec_type for step in STEPS.values()} == set(StepSpec.__subclasses__())
    assert all(
        callable(pkgutil.resolve_name(f"orchestrator.steps.{step.function}")) for step in STEPS.values()
    )


def test_resources_include_gpu_only_when_the_specs_backend_needs_one(trace_cases):
    specs, _ = trace_cases()
    cpu_runs = {
        f"{kind} {backend}" for kind in ("trial", "baseline") for backend in ("simulate", "onnxruntime")
    }
    gpu_runs = {name for name in specs if name.startswith(("trial", "baseline"))} - cpu_runs
    gpu_names = {name for name, spec in specs.items() if spec.resources.gpu}
    assert gpu_names == gpu_runs | {"reference detection", "observe plugin"}
    assert specs["trial onnxruntime"].resources.required_properties == ("cpu",)


@pytest.mark.parametrize(
    ("backend_names", "expected"),
    [
        (["simulate", "onnxruntime"], "none"),
        (["auto", "simulate"], "optional"),
        (["auto", "tensorrt"], "required"),
    ],
)
def test_probe_spec_requires_gpu_only_for_a_gpu_backend(backend_names, expected):
    assert ProbeSpec.from_backends(backend_names).gpu == expected
