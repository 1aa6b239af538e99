import numpy as np
import pytest

from orchestrator.config.schema import ModelConfig, TableConfig, TokenizerConfig
from orchestrator.data.index import DatasetIndex
from orchestrator.data.summary import DataSummary
from orchestrator.errors import DataError
from orchestrator.steps.entries import LoadResult
from orchestrator.steps.registry import compute_step_key
from orchestrator.steps.specs import IndexSpec
from orchestrator.storage.store import Store, StoreKey
from orchestrator.sweep.inputs import InputHasher
from orchestrator.sweep.sources import SourcePlanner


def plan_source(path, planner=None, *, for_evaluation=True, **settings):
    text = None if path.suffix in (".list", ".npz") else TokenizerConfig()
    model = ModelConfig("net.onnx", eval_data=str(path), name="net", text=text, **settings)
    planner = planner or SourcePlanner(InputHasher())
    spec = planner.create_index_spec(model, "model.eval_data", str(path), text, for_evaluation=for_evaluation)
    return model, spec


def has_format_1_key(path, **settings):
    _, spec = plan_source(path, **settings)
    hash_source = InputHasher().hash_data if spec.text_columns is None else InputHasher().hash_tree
    return compute_step_key(spec) == compute_step_key(
        IndexSpec(hash_source("", str(path)), spec.text_columns)
    )


@pytest.mark.parametrize(
    ("name", "text", "keeps_key"),
    [
        ("a.list", "a.jpg 1\n", True),
        ("a.list", "path,camera,label\na.jpg,north,1\n", True),
        ("a.list", "path,category,gold_label\na.jpg,7,1\n", False),
        ("a.tsv", 'idx\tsentence\tlabel\n0\t"good \t1\n', True),
        ("a.txt", "good\nbad\n", True),
        ("a.jsonl", '{"premise": "a", "hypothesis": "b", "label": 1}', True),
        ("a.jsonl", '{"hypothesis": "b", "label": 1, "premise": "a"}', False),
        ("a.csv", "text,sentiment\ngood,1\n", False),
        ("a.csv", "category,text,label\n7,good,1\n", False),
        ("a.csv", "id,text,label\n1,good,1\nTotal,,1\n", False),
        ("a.txt", "text\tlabel\ngood\t1\n", False),
    ],
)
def test_table_keeps_its_store_key_unless_it_was_misread(tmp_path, name, text, keeps_key):
    (tmp_path / "a.jpg").touch()
    (tmp_path / name).write_text(text)
    assert has_format_1_key(tmp_path / name) == keeps_key


def test_arrays_keep_their_store_key_unless_array_labels_are_needed(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=[1])
    assert has_format_1_key(path, table=TableConfig(label_column="y"))
    assert not has_format_1_key(path, task="regression")


def test_target_files_of_a_list_are_in_its_key(tmp_path):
    (tmp_path / "a.jpg").touch()
    (path := tmp_path / "a.list").write_text("a.jpg a.npy\n")
    specs = []
    for target in (1, 2):
        np.save(tmp_path / "a.npy", target)
        specs.append(plan_source(path, task="regression")[1])
    assert specs[0] != specs[1]


def test_ambiguous_label_column_stops_only_an_evaluation_that_uses_labels(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,stars\ngood,1\n")
    with pytest.raises(DataError, match=r"'stars' could be the label.*label_column.*model\.labels=false"):
        plan_source(path)
    plan_source(path, for_evaluation=False)
    plan_source(path, labels=False)
    plan_source(path, task="embedding")
    plan_source(path, table=TableConfig(label_column="stars"))


def test_summary_states_samples_label_column_and_classes_from_stored_entries(tmp_path):
    (path := tmp_path / "a.csv").write_text("Reviews\ntext,sentiment\ngood,1\nbad,0\nfine,1\n")
    planner, store, load_key = (
        SourcePlanner(InputHasher()),
        Store(tmp_path / "store"),
        StoreKey("load", "0" * 32),
    )
    model, spec = plan_source(path, planner)
    planner.add_evaluation(model, "model.eval_data", load_key, StoreKey("reference", "0" * 32))
    assert planner.summarize(store) == []
    store.get_or_create_entry(compute_step_key(spec), lambda _: DatasetIndex([*"abc"], [*"101"], None, ["0"]))
    store.get_or_create_entry(load_key, lambda _: LoadResult([*"ab"], [*"10"], None, []))
    assert [summary.describe() for summary in planner.summarize(store)] == [
        f"net: model.eval_data={path}: 3 samples, 2 evaluated, text from column 'text', labels from column "
        "'sentiment', 2 classes, skipped line 1"
    ]


def test_summary_describes_matched_boxes():
    summary = DataSummary("net", "s", "p", 9, 9, label_source="x", box_count=1200, annotated_count=1)
    assert summary.describe() == "net: s=p: 9 samples, labels from x, 1,200 boxes in 1 image"
