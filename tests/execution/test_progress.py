from orchestrator.execution.progress import ProgressReporter
from orchestrator.steps.messages import StepStatus

WAITING = StepStatus("time", waiting=True, waiting_for="waiting for the CPU lock, held by pid 7")


def collect_messages(statuses_by_second, duration):
    messages, second = [], 0
    reporter = ProgressReporter(messages.append, lambda: second)
    for second in range(duration + 1):
        if second in statuses_by_second:
            reporter.update_status(statuses_by_second[second])
        reporter.report_if_due()
    return messages


def test_long_step_is_reported_every_30_seconds_without_new_statuses():
    statuses = {1: StepStatus("build"), 70: StepStatus("repair", progress="layer 3 of 40")}
    assert collect_messages(statuses, 90) == [
        "build [0:30 elapsed]",
        "build [1:00 elapsed]",
        "repair, layer 3 of 40 [1:30 elapsed]",
    ]


def test_wait_is_reported_after_seconds_and_then_every_30_seconds():
    assert collect_messages({2: WAITING, 3: WAITING}, 40) == [
        f"{WAITING.waiting_for} [0:06 elapsed]",
        f"{WAITING.waiting_for} [0:36 elapsed]",
    ]


def test_short_wait_is_not_reported():
    assert collect_messages({2: WAITING, 4: StepStatus("time")}, 29) == []
