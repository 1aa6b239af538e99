"""Batching: collating samples, padding a short batch, and splitting a batch's outputs by sample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Literal, Protocol, TypeVar

import numpy as np

from orchestrator.errors import DataError, ModelError
from orchestrator.parallel import map_in_threads, split_into_chunks
from orchestrator.tensors import TensorDict, format_shape

Result = TypeVar("Result")

# How a short batch is filled. "cycle" repeats all of its samples in turn, which weights them more evenly
# than "repeat_last" does, for computations from which the padding cannot be removed.
Padding = Literal["repeat_last", "cycle", "none"]


class SampleSource(Protocol):
    """Random access to samples, each a batch of one. A `Dataset` or a list satisfies it."""

    def __getitem__(self, sample_index: int, /) -> TensorDict: ...


@dataclass(frozen=True)
class Batch:
    inputs: TensorDict
    sample_indices: Sequence[int]  # excluding padding
    padding_count: int  # the number of padding samples at the end of `inputs`


@dataclass(frozen=True)
class BatchLoader:
    """Loads `sample_indices` from `dataset`, in order, in batches of `batch_size`.

    With `parallel_reads`, the samples of each batch are read on threads. It is meant for a consumer that
    requests one batch at a time; `map_batches` already loads several batches in parallel.
    """

    dataset: SampleSource
    sample_indices: Sequence[int]
    batch_size: int = 1
    padding: Padding = "repeat_last"
    parallel_reads: bool = False

    @cached_property
    def batch_indices(self) -> list[Sequence[int]]:
        """The sample indices of each batch."""
        return split_into_chunks(self.sample_indices, self.batch_size)

    def __len__(self) -> int:
        return len(self.batch_indices)

    def __getitem__(self, batch_index: int) -> Batch:
        return self.load_batch(self.batch_indices[batch_index])

    def __iter__(self) -> Iterator[Batch]:
        return map(self.load_batch, self.batch_indices)

    def take_batches(self, batch_count: int) -> "BatchLoader":
        """Return a loader of the first `batch_count` batches."""
        return replace(self, sample_indices=self.sample_indices[: batch_count * self.batch_size])

    def load_batch(self, sample_indices: Sequence[int]) -> Batch:
        """Load at most `batch_size` samples as one batch, padded as `padding` specifies."""
        map_samples = map_in_threads if self.parallel_reads else map
        samples = list(map_samples(self.dataset.__getitem__, sample_indices))
        padding_count = 0 if self.padding == "none" else self.batch_size - len(samples)
        repeated = samples if self.padding == "cycle" else samples[-1:]
        padding_samples = [repeated[index % len(repeated)] for index in range(padding_count)]
        return Batch(_collate_samples(samples + padding_samples), sample_indices, padding_count)

    def load_example(self) -> TensorDict:
        """Return a batch made of the first sample alone, for tracing shapes."""
        return self.load_batch(self.sample_indices[:1]).inputs

    def map_batches(self, function: Callable[[Batch], Result], thread_count: int = 0) -> Iterator[Result]:
        """Load each batch and apply `function` on `thread_count` threads (0: automatic), in order."""
        return map_in_threads(
            lambda sample_indices: function(self.load_batch(sample_indices)), self.batch_indices, thread_count
        )

    def split_outputs(
        self, outputs: TensorDict, sample_count: int, *, strict: bool = False
    ) -> list[TensorDict]:
        """Return the outputs of the first `sample_count` samples of a batch, each as a batch of one.

        An output without a leading batch axis is returned whole for every sample, or with `strict` raises
        ModelError. At a batch size of 1 every output belongs to the one sample, whatever its shape.
        """
        if self.batch_size == 1:
            return [outputs]
        size = sample_count if self.padding == "none" else self.batch_size
        unbatched = [name for name, values in outputs.items() if values.shape[:1] != (size,)]
        if strict and unbatched:
            raise ModelError(
                f"output '{unbatched[0]}' has the shape {format_shape(outputs[unbatched[0]].shape)} for a "
                f"batch of {size}, so it cannot be scored sample by sample. Use batch_size=1."
            )
        return [
            {
                name: values if name in unbatched else values[offset : offset + 1]
                for name, values in outputs.items()
            }
            for offset in range(sample_count)
        ]

    def run_by_sample(
        self, run: Callable[[TensorDict], TensorDict], *, strict: bool = False
    ) -> Iterator[TensorDict]:
        """Call `run` on each batch, on threads, and yield each sample's outputs as `split_outputs` does."""

        def run_batch(batch: Batch) -> list[TensorDict]:
            return self.split_outputs(run(batch.inputs), len(batch.sample_indices), strict=strict)

        return chain.from_iterable(self.map_batches(run_batch))


def _collate_samples(samples: list[TensorDict]) -> TensorDict:
    first, *others = samples
    if not others:
        return first
    for name, values in first.items():
        for sample in others:
            if sample[name].shape[1:] != values.shape[1:]:
                raise DataError(
                    f"samples of different shapes cannot share a batch: input '{name}' is "
                    f"{format_shape(values.shape[1:])} in one and {format_shape(sample[name].shape[1:])} in "
                    "another. Pad them to one shape, or use batch_size=1 and calib.batch_size=1."
                )
    return {name: np.concatenate([sample[name] for sample in samples]) for name in first}
