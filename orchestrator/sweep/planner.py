"""Expands trials into the graph of steps that compute them. Steps with equal specs are one step."""

from dataclasses import replace
from pathlib import Path
from typing import Final, NamedTuple

from msgspec import structs

from orchestrator.backends import get_backend
from orchestrator.config.schema import DERIVED_INPUTS, CalibrationConfig, ModelConfig
from orchestrator.data.index import DEFAULT_CALIBRATION_SIZE, is_array_file
from orchestrator.errors import OrchestratorError
from orchestrator.quantization.formats import INT8
from orchestrator.quantization.plan import ATTENTION_PATTERN
from orchestrator.redaction import redact_text
from orchestrator.results.layout import OutputLayout
from orchestrator.results.schema import IDENTITY_PARAMS
from orchestrator.steps import specs
from orchestrator.steps.messages import SystemInfo
from orchestrator.steps.registry import NOISE_REVISION, compute_step_key
from orchestrator.storage.hashing import compute_digest
from orchestrator.storage.store import StoreKey
from orchestrator.sweep import naming
from orchestrator.sweep.conversions import ConversionPlanner
from orchestrator.sweep.evaluation_specs import create_reference_spec, format_installed_version
from orchestrator.sweep.inputs import InputHasher
from orchestrator.sweep.plan import PlannedRun
from orchestrator.sweep.resolution import ResolvedTrialConfig
from orchestrator.sweep.sources import SourcePlanner

# The number of samples from which an FP16 baseline finds the nodes that overflow and must stay FP32.
_OVERFLOW_SAMPLE_COUNT = 64
# The algorithm that a repaired cache's header names: TensorRT's tools and DeepStream accept only this one.
_REPAIRED_CACHE_ALGORITHM: Final = "entropy2"
# Ranking measures every layer against the whole model, so above this it runs only with rank_layers=true.
_MAX_AUTO_RANKED_LAYERS = 200


class _PlannedEvaluation(NamedTuple):
    samples: StoreKey | None = None
    reference: StoreKey | None = None
    evaluation: specs.EvaluationSpec | None = None


class Planner:
    """Builds the step graph, one trial at a time.

    Attributes:
        trials: The planned trials, in the order of their ids.
        specs: The spec of every step, by store key.
        labels: The label of every step, by store key.
        preconditions: For the key of a run, the inspect step that must succeed first. It is in no run's key,
            so that it also checks the runs that are already stored.
        sources: The data sources of the planned trials.
    """

    def __init__(
        self,
        system: SystemInfo,
        hasher: InputHasher,
        output_directory: Path,
        sweep_id: str,
        swept_keys: dict[str, list[str]],
    ) -> None:
        """`swept_keys` holds, for each model name, the settings that its run names must show."""
        self.system, self.hasher = system, hasher
        self.trials: list[PlannedRun] = []
        self.specs: dict[StoreKey, specs.StepSpec] = {}
        self.labels: dict[StoreKey, str] = {}
        self.preconditions: dict[StoreKey, StoreKey] = {}
        self.sources = SourcePlanner(hasher)
        self._sweep_id, self._swept_keys = sweep_id, swept_keys
        self._conversions = ConversionPlanner(hasher, output_directory)
        self._store = OutputLayout(output_directory).store
        self._baselines: dict[str, PlannedRun] = {}
        self._evaluations: dict[str, _PlannedEvaluation] = {}  # planning one reads the store

    @property
    def runs(self) -> list[PlannedRun]:
        """The trials and baselines in execution order: a baseline precedes its first trial."""
        return list(dict.fromkeys(run for trial in self.trials for run in (trial.baseline, trial) if run))

    def add_trial(self, config: ResolvedTrialConfig, *, repaired: bool = False) -> PlannedRun:
        """Plan a trial, its baseline and their dependencies. An invalid input sets the trial's `error`."""
        if repaired:
            config = _to_repaired_config(config)
        swept_keys = self._swept_keys[config.model_name]
        trial = PlannedRun(
            id=f"{len(self.trials) + 1:03}",
            name=naming.format_trial_name(config, swept_keys, repaired=repaired),
            role="trial",
            config=config,
            precision=INT8.name,
            device=self.system.describe_device(config.backend),
            identity=naming.compute_identity(config, repaired=repaired),
            swept_keys=[key for key in swept_keys if key not in IDENTITY_PARAMS],
            repaired=repaired,
        )
        self.trials.append(trial)
        try:
            trial.config = self._conversions.complete_config(config)
            self._plan_trial(trial)
        except OrchestratorError as error:
            trial.error = redact_text(str(error))
        return trial

    def add_ranking(self, trial: PlannedRun) -> StoreKey | None:
        """Plan the step of `trial` again with rank_layers=true. It adds no run, and reuses the other stages.

        Return None if the trial has a ranking already, or if its layers cannot be ranked.
        """
        spec, path = self.specs[trial.store_key] if trial.store_key else None, trial.config.model.path
        if not isinstance(spec, specs.TrialSpec) or spec.rank_layers or spec.repair or spec.samples is None:
            return None
        is_too_deep = self.hasher.get_model_summary(path).layer_count > _MAX_AUTO_RANKED_LAYERS
        if is_too_deep or self.hasher.custom_operators.get(path):
            return None
        return self._add_step(structs.replace(spec, rank_layers=True), f"{trial.name} (ranking layers)")

    def describe_step(self, key: StoreKey) -> str:
        """Return the step's label, with the sample count that distinguishes statistics steps."""
        spec, label = self.specs[key], self.labels[key]
        if not isinstance(spec, specs.StatisticsSpec):
            return label
        return f"{label}: {'up to ' if spec.samples.allow_fewer_samples else ''}{spec.samples.size} samples"

    def _add_step(self, spec: specs.StepSpec, subject: str | None) -> StoreKey:
        key = compute_step_key(spec)
        if key not in self.specs:
            self.specs[key], self.labels[key] = spec, redact_text(f"{spec.kind} {subject}")
        return key

    def _plan_trial(self, trial: PlannedRun) -> None:
        config, calib = trial.config, trial.config.calib
        float_model = self._plan_float_model(config)
        samples = statistics = None
        if dataset := self._plan_dataset(config.model, for_evaluation=False):
            size = calib.size or DEFAULT_CALIBRATION_SIZE
            samples = specs.CalibrationDataSpec(dataset, calib.seed, size, allow_fewer_samples=not calib.size)
            statistics = self._plan_statistics(config, float_model, samples)
        cache_file = self.hasher.hash_file("calib.cache", calib.cache) if calib.cache else None
        engine = self._plan_engine(config, float_model)
        trial.baseline = self._plan_baseline(config, float_model, samples)
        keep_float = config.model.keep_float
        if not get_backend(config.backend).supports_int8_attention(config, self.system):
            keep_float = [*keep_float, ATTENTION_PATTERN]
        spec = specs.TrialSpec(
            engine=engine,
            statistics=statistics,
            # `statistics` identifies the samples, and `cache` identifies an imported cache by its content.
            calib=replace(calib, size=None, seed=0, cache=None),
            cache=cache_file,
            samples=samples,
            keep_float=keep_float,
            repair=self._plan_repair(config, engine, samples, keep_float) if trial.repaired else None,
            rank_layers=config.rank_layers,
        )
        trial.store_key = self._add_step(spec, trial.name)
        if not self.hasher.get_model_summary(config.model.path).is_plain:
            self._plan_inspection(config.model, float_model, [trial.baseline, trial])

    def _plan_inspection(
        self, model: ModelConfig, float_model: specs.FloatModelSpec, runs: list[PlannedRun]
    ) -> None:
        dataset = self._plan_dataset(model, for_evaluation=True)
        key = self._add_step(specs.InspectionSpec(float_model.prepared, dataset), model.name)
        for run in runs:
            assert run.store_key is not None
            run.inspection_key = self.preconditions[run.store_key] = key

    def _plan_baseline(
        self,
        config: ResolvedTrialConfig,
        float_model: specs.FloatModelSpec,
        samples: specs.CalibrationDataSpec | None,
    ) -> PlannedRun:
        config = replace(config, tensorrt=replace(config.tensorrt, mode="explicit"))
        engine = self._plan_engine(config, float_model)
        baseline_key = compute_digest(config.model_name, engine)
        if baseline_key not in self._baselines:
            precision = get_backend(config.backend).capabilities.float_precision
            statistics = None
            if samples is not None and precision == "fp16":
                samples = structs.replace(samples, size=_OVERFLOW_SAMPLE_COUNT, allow_fewer_samples=True)
                statistics = self._plan_statistics(config, float_model, samples)
            name = naming.format_baseline_name(config, self._swept_keys[config.model_name], precision)
            is_converted = self._plan_conversion(config.model) is not None
            self._baselines[baseline_key] = PlannedRun(
                id=f"f{len(self._baselines) + 1:02}",
                name=name,
                role="baseline",
                config=config,
                precision=precision,
                device=engine.timing.hardware,
                store_key=self._add_step(specs.BaselineSpec(engine, statistics, is_converted), name),
            )
        return self._baselines[baseline_key]

    def _plan_repair(
        self,
        config: ResolvedTrialConfig,
        engine: specs.EngineSpec,
        samples: specs.CalibrationDataSpec | None,
        keep_float: list[str],
    ) -> StoreKey:
        assert samples is not None
        assert engine.reference is not None
        spec = specs.RepairSpec(
            prepared=engine.prepared,
            samples=samples,
            reference=engine.reference,
            keep_float=keep_float,
            max_drop=config.max_drop,
            min_agreement=config.min_agreement,
            evaluation=engine.evaluation,
        )
        return self._add_step(spec, config.model_name)

    def _plan_statistics(
        self,
        config: ResolvedTrialConfig,
        float_model: specs.FloatModelSpec,
        samples: specs.CalibrationDataSpec,
    ) -> StoreKey:
        batch_size = None if config.calib.native else config.calib.batch_size
        spec = specs.StatisticsSpec(float_model, samples, batch_size)
        return self._add_step(spec, f"{config.model_name} seed={samples.seed}")

    def _plan_engine(
        self, config: ResolvedTrialConfig, float_model: specs.FloatModelSpec
    ) -> specs.EngineSpec:
        model, latency, backend = config.model, config.latency, get_backend(config.backend)
        if (evaluation_key := compute_digest(model, float_model)) not in self._evaluations:
            self._evaluations[evaluation_key] = self._plan_evaluation(model, float_model)
        samples, reference, evaluation = self._evaluations[evaluation_key]
        cache_nonce = self._sweep_id if latency.fresh and backend.capabilities.measures_latency else ""
        device = self.system.describe_device(config.backend)
        return specs.EngineSpec(
            prepared=float_model.prepared,
            backend_config=backend.create_config(config, self.system),
            plugins=self._hash_plugin_libraries(config),
            batch_size=config.batch_size,
            shapes=model.shapes,
            samples=samples,
            reference=reference,
            timing=specs.TimingSpec(latency.seconds, latency.cuda_graph, device, cache_nonce),
            evaluation=evaluation,
        )

    def _plan_evaluation(self, model: ModelConfig, float_model: specs.FloatModelSpec) -> _PlannedEvaluation:
        if (dataset := self._plan_dataset(model, for_evaluation=True)) is None:
            return _PlannedEvaluation()
        samples = self._add_step(specs.LoadSpec(float_model.prepared, dataset, model.eval_size), model.name)
        reference_spec = create_reference_spec(model, float_model, samples, self.hasher, self._store)
        reference = self._add_step(reference_spec, model.name)
        self.sources.add_evaluation(model, dataset.setting, samples, reference)
        return _PlannedEvaluation(samples, reference, reference_spec.evaluation)

    def _plan_conversion(self, model: ModelConfig) -> StoreKey | None:
        spec = self._conversions.create_spec(model)
        return self._add_step(spec, model.name) if spec else None

    def _plan_float_model(self, config: ResolvedTrialConfig) -> specs.FloatModelSpec:
        model, backend = config.model, get_backend(config.backend)
        converted = self._plan_conversion(model)
        file = None if converted else self.hasher.hash_model(model.path)
        libraries = self._format_library_versions("onnx", "onnxruntime")
        if self.hasher.get_model_summary(model.path).is_random:
            libraries += f" noise {NOISE_REVISION}"
        prepared = self._add_step(specs.PrepareSpec(file, libraries, converted), model.name)
        if not (backend.capabilities.supports_plugins and self.hasher.custom_operators.get(model.path)):
            return specs.FloatModelSpec(prepared, None, [])
        backend_config = backend.create_float_config(config, self.system)
        return specs.FloatModelSpec(prepared, backend_config, self._hash_plugin_libraries(config))

    def _hash_plugin_libraries(self, config: ResolvedTrialConfig) -> list[specs.ContentDigest]:
        paths = config.model.plugins if get_backend(config.backend).capabilities.supports_plugins else []
        return [self.hasher.hash_file("model.plugins", path) for path in paths]

    def _plan_dataset(self, model: ModelConfig, *, for_evaluation: bool) -> specs.DatasetSpec | None:
        """Plan the index of a data source. Without `model.eval_data`, evaluation uses `model.calib_data`."""
        uses_eval_data = for_evaluation and model.eval_data
        setting: specs.DataSetting = "model.eval_data" if uses_eval_data else "model.calib_data"
        if (path := model.eval_data if uses_eval_data else model.calib_data) is None:
            return None
        has_arrays = is_array_file(Path(path))
        # Texts are in one file. A text model's data may also be arrays that are already tokenized.
        text = None if has_arrays or Path(path).is_dir() else model.text
        index_spec = self.sources.create_index_spec(model, setting, path, text, for_evaluation=for_evaluation)
        dataset = specs.DatasetSpec(
            setting=setting,
            source=index_spec.source,
            index=self._add_step(index_spec, Path(path).name),
            preprocess=None,
            holdout=None if model.eval_data else model.holdout,
            libraries=self._format_library_versions("pillow"),
        )
        if text is not None:
            return structs.replace(
                dataset,
                libraries=format_installed_version("tokenizers"),
                text=replace(text, tokenizer=None),
                tokenizer=self.hasher.hash_tokenizer(text.tokenizer) if text.tokenizer else None,
                converted=None if text.tokenizer else self._plan_conversion(model),
            )
        return dataset if has_arrays else self._add_preprocessing(dataset, model)

    def _add_preprocessing(self, dataset: specs.DatasetSpec, model: ModelConfig) -> specs.DatasetSpec:
        """Return `dataset` with the settings that convert its images to the inputs of `model`."""
        if (inherited := model.inherited_preprocess_fields) and not model.reader:
            dataset = structs.replace(dataset, converted=self._plan_conversion(model), inherited=inherited)
        if (preprocess := model.preprocess) is None:
            return dataset
        constants = {
            name: self.hasher.hash_file(f"model.preprocess.inputs.{name}", value)
            for name, value in preprocess.inputs.items()
            if isinstance(value, str) and value not in DERIVED_INPUTS
        }
        inputs = preprocess.inputs | dict.fromkeys(constants, "")  # a path must not be part of a store key
        return structs.replace(dataset, preprocess=replace(preprocess, inputs=inputs), constants=constants)

    def _format_library_versions(self, *names: str) -> str:
        return " ".join(f"{name} {self.system.versions[name]}" for name in names)


def _to_repaired_config(config: ResolvedTrialConfig) -> ResolvedTrialConfig:
    """Reset the calibration settings that repair ignores, to keep them out of its key and its command."""
    calib = CalibrationConfig(
        algo=_REPAIRED_CACHE_ALGORITHM,
        size=config.calib.size,
        seed=config.calib.seed,
        cache_version=config.calib.cache_version,
    )
    return replace(config, calib=calib, repair="always")
