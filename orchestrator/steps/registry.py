"""The registry of steps and stages, and their store keys.

A step is a process. A stage is a part of a step whose result has its own store entry. Increment the
`revision` of either when a code change alters its result: this invalidates its entries, and those of
everything that lists it in `stages`.
"""

from dataclasses import dataclass

from orchestrator.steps import specs
from orchestrator.storage.hashing import compute_digest
from orchestrator.storage.store import StoreKey


@dataclass(frozen=True)
class StageDefinition:
    revision: int
    stages: tuple[str, ...] = ()  # the stages that it runs directly


@dataclass(frozen=True)
class StepDefinition:
    spec_type: type[specs.StepSpec]  # declares the step's kind and resources
    function: str  # "module:function" in this package, imported only by the step's process
    revision: int
    stages: tuple[str, ...] = ()


STAGES = {
    "decode": StageDefinition(revision=2),
    "quantize": StageDefinition(revision=3),
    "rank": StageDefinition(revision=3),
    "tactics": StageDefinition(revision=2),
    "template": StageDefinition(revision=2, stages=("tactics",)),
    "build": StageDefinition(revision=2, stages=("tactics", "template")),
    "evaluate": StageDefinition(revision=1),
    "time": StageDefinition(revision=2),
}
# Box layouts whose decoding has changed since store format 1. Each invalidates only its own references.
LAYOUT_REVISIONS = {"rcnn": 2}
# Of the handling of random operators. It enters the keys of only the models that have one.
NOISE_REVISION = 1
_ENGINE_STAGES = ("build", "evaluate", "time")
STEPS = {
    step.spec_type.kind: step
    for step in (
        StepDefinition(specs.ProbeSpec, "probe:run_probe_step", revision=1),
        StepDefinition(specs.ConvertSpec, "convert:run_convert_step", revision=2),
        StepDefinition(specs.PrepareSpec, "prepare:run_prepare_step", revision=2),
        StepDefinition(specs.IndexSpec, "data:run_index_step", revision=2),
        StepDefinition(specs.InspectionSpec, "inspection:run_inspection_step", revision=1),
        StepDefinition(specs.LoadSpec, "data:run_load_step", revision=2, stages=("decode",)),
        StepDefinition(specs.ReferenceSpec, "reference:run_reference_step", revision=2),
        StepDefinition(specs.StatisticsSpec, "statistics:run_statistics_step", revision=1),
        StepDefinition(specs.RepairSpec, "repair:run_repair_step", revision=4),
        StepDefinition(specs.BaselineSpec, "trial:run_baseline_step", revision=1, stages=_ENGINE_STAGES),
        StepDefinition(
            specs.TrialSpec, "trial:run_trial_step", revision=1, stages=("quantize", "rank", *_ENGINE_STAGES)
        ),
    )
}

# Never edit these two: they keep the keys of store format 1 valid. A stage enters the keys of its dependents
# only once its revision differs from the one here. Format 1 hashed a fixed list into the keys of runs.
_FORMAT_1_REVISIONS = {
    "decode": 2, "quantize": 3, "rank": 3, "tactics": 2, "template": 2, "build": 2, "evaluate": 1, "time": 2,
}  # fmt: skip
_FORMAT_1_KEY_PREFIXES = {"trial": (2, 3, 3, 2, 1, 2), "baseline": (2, 3, 3, 2, 1, 2)}


def compute_step_key(spec: specs.StepSpec) -> StoreKey:
    return compute_key(spec.kind, spec)


def compute_key(kind: str, *inputs: object) -> StoreKey:
    """Return the key of the step or stage `kind` for `inputs`.

    A stored entry is reused without running its stages, so the key includes their revisions.
    """
    definition = STEPS.get(kind) or STAGES[kind]
    stage_revisions = [
        *_FORMAT_1_KEY_PREFIXES.get(kind, ()),
        *(
            (name, STAGES[name].revision)
            for name in sorted(_collect_stages(definition.stages))
            if STAGES[name].revision != _FORMAT_1_REVISIONS.get(name)
        ),
    ]
    return StoreKey(kind, compute_digest(definition.revision, stage_revisions, *inputs))


def _collect_stages(names: tuple[str, ...]) -> set[str]:
    """Return `names` and all stages nested in them."""
    return set(names).union(*(_collect_stages(STAGES[name].stages) for name in names))
