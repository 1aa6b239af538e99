from orchestrator.graph.graph import Graph
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.repair.equalization import FoldedEqualizationPass, SmoothingPass, find_smoothing_nodes
from orchestrator.repair.fallback import FloatFallbackPass
from orchestrator.repair.pipeline import create_context
from orchestrator.repair.ranges import RangeSelectionPass
from orchestrator.repair.reconstruction import BiasSelectionPass, ReconstructionPass
from orchestrator.repair.state import RepairState
from tests.repair.networks import SILU, build_imbalanced_network


def test_no_pass_modifies_its_input_state() -> None:
    network = build_imbalanced_network(SILU)
    context, _, _ = create_context(Graph(network.model), PrecisionPlan(), network.create_loader(16), None)
    state = RepairState(network.model)
    smoothing_nodes = find_smoothing_nodes(FoldedEqualizationPass().apply(state, context), context)
    assert smoothing_nodes
    for repair_pass in (
        FoldedEqualizationPass(),
        SmoothingPass(smoothing_nodes),
        FloatFallbackPass(frozenset({"mixed"})),
        RangeSelectionPass(),
        ReconstructionPass(),
        BiasSelectionPass.from_model(network.model, context),
    ):
        before = (state.model.SerializeToString(), dict(state.dynamic_ranges), state.plan.float_layers)
        next_state = repair_pass.apply(state, context)
        assert (state.model.SerializeToString(), state.dynamic_ranges, state.plan.float_layers) == before
        state = next_state
    assert state.plan.float_layers == ["mixed"]
