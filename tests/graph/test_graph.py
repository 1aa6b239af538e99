import numpy as np
from onnx.helper import make_node

from orchestrator.graph.graph import Graph
from orchestrator.graph.traversal import find_reachable
from tests.models import make_classifier


def test_find_reachable_includes_roots_and_terminates_on_cycle():
    neighbors = {"a": "bc", "b": "a", "c": "", "d": "a"}
    assert find_reachable("a", neighbors.get) == {"a", "b", "c"}


def test_find_reachable_does_not_recurse_on_long_chain():
    assert len(find_reachable([50_000], lambda index: [index - 1] if index else [])) == 50_001


def test_find_ancestors_returns_tensor_and_its_dependencies():
    assert Graph(make_classifier()).find_ancestors(["r1"]) == {"r1", "c1", "x", "w1", "b1"}


def test_replace_nodes_reindexes_graph_and_removes_dead_nodes():
    graph = Graph(make_classifier())
    conv1, relu1, conv2, add, *tail = graph.nodes
    gain = graph.add_initializer("gain", np.float32(2))
    scale = graph.make_node("Mul", ["r1", gain], "scaled")
    add.input[0] = "scaled"
    graph.replace_nodes([conv1, relu1, conv2, scale, add, *tail])

    assert graph.nodes == list(graph.model.graph.node)
    assert [node.name for node in graph.consumers["r1"]] == [scale.name, "add"]
    assert "c2" not in graph.producers
    assert set(graph.initializers) == {"w1", "b1", "w3", "b3", "gain"}
    graph.producers["scaled"].op_type = "Div"
    assert graph.model.graph.node[2].op_type == "Div"


def test_make_unique_name_avoids_names_added_by_replace_nodes():
    graph = Graph(make_classifier())
    graph.nodes[-1].output[0] = "logits"
    graph.replace_nodes([*graph.nodes, make_node("Softmax", ["logits"], ["y"], "softmax")])
    assert [graph.make_unique_name("logits") for _ in range(2)] == ["logits_1", "logits_2"]
