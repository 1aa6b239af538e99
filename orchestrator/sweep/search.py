"""Search strategies, which add trials to a sweep on the basis of its results."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from orchestrator.results.budget import assess_runs
from orchestrator.results.schema import Run
from orchestrator.sweep.plan import PlannedRun
from orchestrator.sweep.resolution import ResolvedTrialConfig


@dataclass(frozen=True)
class TrialProposal:
    """A trial to add to the sweep. Equal proposals are one trial.

    Attributes:
        source_run_id: The id of the completed run from which the trial is derived.
        config: The trial's settings.
        repaired: Whether a repair step produces the model and its dynamic ranges. Repair uses the
            calibration samples of `config`, and none of its other calibration settings.
        ranking_only: Whether to add no trial, and only rank the layers of the run `source_run_id`.
    """

    source_run_id: str
    config: ResolvedTrialConfig
    repaired: bool = False
    ranking_only: bool = False


class SearchStrategy(Protocol):
    def propose_trials(self, completed_runs: Mapping[str, Run]) -> list[TrialProposal]:
        """Return every trial that `completed_runs` (by run id) call for, including earlier proposals.

        The runner calls this after runs complete, plans the proposals that are new, and ends the sweep when
        all runs are complete and none is new. The result must depend only on `completed_runs`: a rerun then
        proposes the same trials from the stored results, and resumes where the last sweep stopped.
        """


class RepairStrategy:
    """Proposes one repaired trial for each completed group of `trials` that needs one.

    A group has one model, backend, batch size and value of `repair`. With `repair=always` it needs one if it
    has a scored trial. Otherwise it does if a more accurate engine could change the verdict on its best
    trial; with `repair=never`, that trial's layers are ranked instead.
    """

    def __init__(self, trials: Iterable[PlannedRun], custom_operators: Mapping[str, list[str]]) -> None:
        """`custom_operators` maps a model's path to its operators that need a TensorRT plugin."""
        groups = defaultdict(list)
        for trial in trials:
            config = trial.config
            # Repair and ranking run the model on ONNX Runtime, over calibration data.
            if config.model.calib_data and not custom_operators.get(config.model.path):
                groups[config.model_name, config.backend, config.batch_size, config.repair].append(trial)
        self._groups = list(groups.values())
        self._proposals: dict[int, TrialProposal | None] = {}  # by the index of a completed group

    def propose_trials(self, completed_runs: Mapping[str, Run]) -> list[TrialProposal]:
        for index, group in enumerate(self._groups):
            # In reverse, because trials complete roughly in order.
            if index not in self._proposals and all(trial.id in completed_runs for trial in reversed(group)):
                self._proposals[index] = _propose_for_group(group, completed_runs)
        return [proposal for _, proposal in sorted(self._proposals.items()) if proposal]


def _propose_for_group(group: list[PlannedRun], completed_runs: Mapping[str, Run]) -> TrialProposal | None:
    assessments = assess_runs(completed_runs[trial.id] for trial in group)
    if not (scored_trials := [trial for trial in group if trial.id in assessments]):
        return None
    best = min(scored_trials, key=lambda trial: assessments[trial.id].rank)
    if best.config.repair != "always" and not assessments[best.id].calls_for_repair:
        return None
    if best.config.repair == "never":
        return None if best.config.rank_layers else TrialProposal(best.id, best.config, ranking_only=True)
    source = max(scored_trials, key=lambda trial: completed_runs[trial.id].params["calib.size"])
    return TrialProposal(source.id, source.config, repaired=True)
