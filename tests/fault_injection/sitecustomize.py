"""Fault injection hook, loaded by every Python process with this directory on PYTHONPATH. See ../harness.py.

It records the store entries that each step begins and publishes. A step's fault is injected after a stage
has written its files and before it publishes them.
"""

import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

STATE_DIRECTORY = Path(os.environ["FAULT_INJECTION_DIRECTORY"])
IS_STEP = "orchestrator.steps" in sys.orig_argv
LABEL = sys.orig_argv[-1] if IS_STEP else "parent"
FAULT_NAME = json.loads(os.environ["INJECTED_FAULTS"]).get(LABEL)


def record_event(event, subject):
    with (STATE_DIRECTORY / "events").open("a") as events_file:
        events_file.write(json.dumps([event, subject]) + "\n")


def simulate_segfault():
    ctypes.string_at(0)


def simulate_abort():
    os.abort()


def simulate_out_of_memory():
    os.kill(os.getpid(), signal.SIGKILL)  # the signal of the kernel's OOM killer


def simulate_illegal_address():
    os.write(2, b"[TRT] [E] 1: Cuda Runtime (an illegal memory access was encountered)\n")
    os.abort()


def simulate_exception():
    raise RuntimeError("a bug in a library")


def simulate_hang():
    """Block as native code does: ignore catchable signals, and keep a child process."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    subprocess.run(["sleep", "3600"])


def simulate_pause():
    while not (STATE_DIRECTORY / "resume").exists():
        time.sleep(0.05)


def inject_fault():
    record_event("injected", LABEL)
    globals()[f"simulate_{FAULT_NAME}"]()


def audit_step(event, arguments):
    if event == "os.mkdir" and Path(arguments[0]).parent.name == "work":
        if not Path(arguments[0]).exists():  # mkdir(exist_ok=True) raises the event too
            record_event("began", Path(arguments[0]).name)
    elif event == "os.rename" and Path(arguments[0]).parent.name == "work":
        record_event("stored", Path(arguments[0]).name)
    elif FAULT_NAME and event == "open" and str(arguments[0]).endswith("entry.json") and "w" in arguments[1]:
        inject_fault()


def audit_parent(event, arguments):
    if event == "shutil.copyfile" and "mlartifacts" in str(arguments[1]):  # a run is partially logged
        inject_fault()


if IS_STEP:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    record_event("started", LABEL)
    sys.addaudithook(audit_step)
elif FAULT_NAME:
    sys.addaudithook(audit_parent)
