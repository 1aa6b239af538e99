from orchestrator.repair.fallback import FallbackPlan, LayerOptions, select_fallback_plan

LAYERS = [
    LayerOptions("depthwise", noise=60, smoothed_noise=1, smoothing_cost=4, float_cost=1, mac_percent=5),
    LayerOptions("large", noise=38, smoothed_noise=2, smoothing_cost=4, float_cost=9, mac_percent=45),
    LayerOptions("insensitive", noise=2, smoothed_noise=2, smoothing_cost=0, float_cost=9, mac_percent=50),
]


def test_fallback_plan_is_empty_when_target_is_met() -> None:
    assert select_fallback_plan(LAYERS, 1.0, 10) == FallbackPlan()


def test_fallback_plan_changes_only_what_the_target_requires() -> None:
    plan = select_fallback_plan(LAYERS, 0.5, 10)
    assert (plan.float_nodes, plan.smoothed_layers) == ({"depthwise"}, set())


def test_fallback_plan_never_exceeds_max_float_percent() -> None:
    plan = select_fallback_plan(LAYERS, 0.0, 10)
    assert (plan.float_nodes, plan.smoothed_layers) == ({"depthwise"}, {"large"})
    plan = select_fallback_plan(LAYERS, 0.0, 4)
    assert (plan.float_nodes, plan.smoothed_layers) == (set(), {"depthwise", "large"})


def test_fallback_plan_keeps_at_least_one_layer_quantized() -> None:
    assert len(select_fallback_plan(LAYERS, 0.0, 100).float_nodes) < len(LAYERS)
    assert not select_fallback_plan(LAYERS[:1], 0.0, 100).float_nodes
