"""TensorRT's calibrators, supplied with calibration batches or with an existing cache."""

from typing import Any, NamedTuple

import numpy as np
import tensorrt as trt
from pycuda import driver

from orchestrator.backends.protocol import NativeCalibration
from orchestrator.backends.tensorrt.cuda import DeviceBuffer, cast_input
from orchestrator.errors import CacheError

_CALIBRATOR_CLASS_NAMES = {
    "entropy2": "IInt8EntropyCalibrator2",
    "entropy": "IInt8EntropyCalibrator",
    "minmax": "IInt8MinMaxCalibrator",
    "legacy": "IInt8LegacyCalibrator",
}


class CachedCalibration(NamedTuple):
    """A complete calibration cache, with which TensorRT needs no calibration data."""

    algorithm: str
    cache: bytes


class CalibrationDataReader:
    """The state behind a calibrator's callbacks.

    TensorRT treats an exception in a callback as the end of the data and still writes a cache, so the
    exception is saved for `raise_deferred_error`.
    """

    def __init__(self, source: NativeCalibration | CachedCalibration) -> None:
        self.cache = source.cache if isinstance(source, CachedCalibration) else None
        self._algorithm = source.algorithm
        self._native = None if isinstance(source, CachedCalibration) else source
        self._input_dtypes: dict[str, np.dtype[Any]] = {}
        self._buffers: dict[str, DeviceBuffer] = {}
        self._stream = driver.Stream()
        self._read_batch_count = 0
        self._deferred_error: BaseException | None = None

    def create_calibrator(self, input_dtypes: dict[str, np.dtype[Any]]) -> Any:
        """Return an IInt8Calibrator that reads from this object, for a network with `input_dtypes`."""
        self._input_dtypes = input_dtypes
        return _create_calibrator(self._algorithm, self, self._native.percentile if self._native else 100.0)

    def upload_next_batch(self, input_names: list[str]) -> list[int] | None:
        """Return the device address of each input, or None after the last batch or an error."""
        try:
            if self._native is None:
                raise CacheError("TensorRT rejected the cache, and requested calibration data instead.")
            if self._read_batch_count == len(self._native.batches):
                return None
            inputs = self._native.load_batch(self._native.batches[self._read_batch_count])
            for name in input_names:
                values = cast_input(inputs[name], self._input_dtypes[name], name)
                if name not in self._buffers:
                    self._buffers[name] = DeviceBuffer(name, values.nbytes)
                self._buffers[name].write_host_array(values)
                self._buffers[name].copy_to_device(self._stream)
            self._stream.synchronize()
            self._read_batch_count += 1
            return [self._buffers[name].address for name in input_names]
        except BaseException as error:
            self._deferred_error = error
            return None

    def raise_deferred_error(self) -> None:
        if self._deferred_error is not None:
            raise self._deferred_error

    def save_cache(self) -> None:
        """Write a native calibration's cache. Raise CacheError unless TensorRT read every batch."""
        if self._native is not None:
            if self._read_batch_count < len(self._native.batches) or self.cache is None:
                raise CacheError(
                    f"TensorRT read {self._read_batch_count} of {len(self._native.batches)} calibration "
                    f"batches{'' if self.cache else ' and wrote no cache'}."
                )
            self._native.cache_path.write_bytes(self.cache)


def _create_calibrator(algorithm: str, reader: CalibrationDataReader, percentile: float) -> Any:
    base_class = getattr(trt, _CALIBRATOR_CLASS_NAMES[algorithm])

    class Calibrator(base_class):  # type: ignore[misc, valid-type]
        def get_batch_size(self) -> int:
            return 1  # with an explicit batch axis, the calibration profile specifies the batch size

        def get_batch(self, names: list[str]) -> list[int] | None:
            return reader.upload_next_batch(names)

        def read_calibration_cache(self) -> bytes | None:
            return reader.cache

        def write_calibration_cache(self, cache: memoryview) -> None:
            reader.cache = bytes(cache)

        # TensorRT calls the remaining methods only on the legacy calibrator.
        def get_quantile(self) -> float:
            return percentile / 100

        def get_regression_cutoff(self) -> float:
            return 1.0

        def read_histogram_cache(self, *_: object) -> None:
            return None

        def write_histogram_cache(self, *_: object) -> None:
            return None

    return Calibrator()
