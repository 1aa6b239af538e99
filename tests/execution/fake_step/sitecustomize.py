"""Replaces the index step with a fake that uses the fake GPUs. See ../fake_sweep.py.

The probe, the supervisor and the locks are the real ones.
"""

import os
import resource
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

if "FAULT_INJECTION_DIRECTORY" in os.environ:  # Python loads only the first sitecustomize on its path
    FAULT_INJECTION = runpy.run_path(str(Path(__file__).parents[2] / "fault_injection/sitecustomize.py"))

STATE_DIRECTORY = Path(os.environ["FAKE_GPU_STATE_DIRECTORY"])
LABEL = sys.orig_argv[-1] if "orchestrator.steps" in sys.orig_argv else ""


def run_fake_step(context, spec):
    """Act on the keywords in LABEL, then report the GPU, the locks and the cores that the step received."""
    from tests.backends.fakes import FakeGpus

    gpus = FakeGpus.from_environment()
    if "breaks" in LABEL and (not any(STATE_DIRECTORY.glob("broken-*")) or "all" in LABEL):
        gpus.set_state("broken")
    if "fills" in LABEL:
        gpus.set_state("full")
    drops_gpu = "drops" in LABEL and not any(STATE_DIRECTORY.glob("dropped-*"))
    if drops_gpu:
        gpus.set_state("dropped")
    if drops_gpu or gpus.has_state("broken") or "crashes" in LABEL:
        with (STATE_DIRECTORY / "crashes").open("a") as crash_log:
            print(LABEL, file=crash_log)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    with context.lock_device_exclusive():
        start_time = time.time()
        if "barrier" in LABEL:  # passes only if two GPUs can be locked exclusively at once
            (STATE_DIRECTORY / f"arrived-{LABEL}").touch()
            while len(list(STATE_DIRECTORY.glob("arrived-*"))) < 2:
                time.sleep(0.02)
        time.sleep(0.3)
        context.status.value = {
            "model": gpus.describe_gpu().hardware["gpu"],
            "gpu": gpus.current_name,
            "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "locks": context.request.devices,
            "interval": [start_time, time.time()],
            "core_count": len(os.sched_getaffinity(0)),
        }


if LABEL.startswith("fake"):
    sys.modules["orchestrator.steps.data"] = SimpleNamespace(run_index_step=run_fake_step)
elif "submitit.core._submit" in sys.orig_argv and (STATE_DIRECTORY / "missing-submitit").exists():
    sys.modules["submitit"] = None
