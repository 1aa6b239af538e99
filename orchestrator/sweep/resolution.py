"""Resolves the trial settings that depend on the system or on the sweep's other trials."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.backends import resolve_trial_config
from orchestrator.config.model_source import get_naming_path
from orchestrator.config.schema import ModelConfig, TrialConfig
from orchestrator.redaction import redact_text
from orchestrator.steps.messages import SystemInfo
from orchestrator.storage.hashing import compute_digest


@dataclass(frozen=True)
class ResolvedTrialConfig(TrialConfig):
    """Trial settings in which `backend` is not "auto", and `model.name` and `calib.cache_version` are set.

    It adds no field, so it is serialized and hashed like the equivalent explicit TrialConfig.
    """

    @property
    def model_name(self) -> str:
        assert self.model.name is not None
        return self.model.name


def resolve_trials(configs: Sequence[TrialConfig], system: SystemInfo) -> list[ResolvedTrialConfig]:
    """Resolve `configs` for `system` and drop duplicates. Raise ConfigError for an unsupported setting."""
    model_names = choose_model_names([config.model for config in configs])
    distinct_configs = {}
    for config, model_name in zip(configs, model_names, strict=True):
        named_config = replace(config, model=replace(config.model, name=model_name))
        resolved_config = ResolvedTrialConfig(**vars(resolve_trial_config(named_config, system)))
        distinct_configs[compute_digest(resolved_config)] = resolved_config
    return list(distinct_configs.values())


def choose_model_names(models: Sequence[ModelConfig]) -> list[str]:
    """Name each model by `model.name` or its file's stem. On a collision, use a unique suffix of its path."""
    paths_by_name: dict[str, set[Path]] = defaultdict(set)
    distinct_models = {(model.name, model.path): model for model in models}
    for model in distinct_models.values():
        path = get_naming_path(model.path)
        paths_by_name[model.name or path.stem].add(path)

    def choose_name(model: ModelConfig) -> str:
        path = get_naming_path(model.path)
        colliding_paths = paths_by_name[model.name or path.stem] - {path}
        if not colliding_paths:
            return model.name or path.stem
        unique_parts = next(
            path.parts[-length:]
            for length in range(1, len(path.parts) + 1)
            if all(other.parts[-length:] != path.parts[-length:] for other in colliding_paths)
        )
        return " ".join(filter(None, [model.name, str(Path(*unique_parts).with_suffix(""))]))

    names = {key: redact_text(choose_name(model)) for key, model in distinct_models.items()}
    return [names[model.name, model.path] for model in models]
