from types import SimpleNamespace

import numpy as np
import pytest

from orchestrator.data.index import build_index
from orchestrator.steps.data import open_label_arrays, open_source_label_arrays
from orchestrator.storage.store import Store, StoreKey


@pytest.mark.parametrize("shape", [(3,), (3, 2, 4)])
def test_npz_labels_are_stored_as_arrays_in_evaluation_order(tmp_path, shape):
    labels = np.random.default_rng(0).normal(size=shape)
    np.savez(source := tmp_path / "a.npz", x=np.arange(3), labels=labels)
    store = Store(tmp_path / "store")
    index_entry = store.get_or_create_entry(
        StoreKey("index", "0" * 32), lambda directory: build_index(source, directory, keeps_label_arrays=True)
    )
    context = SimpleNamespace(get_entry=lambda _: index_entry, resolve_path=lambda _: source)
    arrays = open_source_label_arrays(context, SimpleNamespace(index=None, source=None))
    load_entry = store.get_or_create_entry(StoreKey("load", "0" * 32), lambda path: arrays.save(path, [2, 0]))
    assert [array.tolist() for array in open_label_arrays(load_entry)] == labels[[2, 0]].tolist()
