"""Real clusters on loopback, each in a temporary directory. Their GPUs are fakes."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from ipaddress import ip_address

import psutil
import pytest

from tests.conftest import CommandLine
from tests.execution.fake_sweep import create_fake_step_environment
from tests.harness import FaultInjector, wait_until


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


def is_loopback_host(name):
    try:
        return all(ip_address(record[4][0]).is_loopback for record in socket.getaddrinfo(name, None))
    except socket.gaierror:
        return False


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Cluster:
    def __init__(self, directory, faults):
        self.directory, self.cli, self._daemons = directory, CommandLine(directory), []
        self.env = self.cli.env
        for name in [name for name in self.env if name.startswith(("RAY_", "SLURM_", "SBATCH_", "CUDA_"))]:
            del self.env[name]
        self.injector = FaultInjector(directory, self.env)
        self.injector.set_faults(faults)
        self.env |= create_fake_step_environment(self.env, directory, "first:A,A")

    def start_daemon(self, *command):
        with (self.directory / "daemons.log").open("a") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.directory, "start_new_session": True}
            self._daemons.append(subprocess.Popen(command, env=self.env, stdin=subprocess.PIPE, **options))
        return self._daemons[-1]

    def run_command(self, *command):
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=60).stdout

    def list_step_processes(self):
        processes = []
        for process in self.injector.list_processes():
            with suppress(psutil.Error):
                processes += [process] if "orchestrator.steps" in process.cmdline() else []
        return processes

    def close(self):
        """Kill the daemons' descendants, and processes with this cluster's directory in their environment."""
        daemons = [psutil.Process(daemon.pid) for daemon in self._daemons if daemon.poll() is None]
        processes = daemons + [child for daemon in daemons for child in daemon.children(recursive=True)]
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("SLURM_CONF") == str(self.directory / "slurm.conf"):
                processes.append(process)
        kill_processes(processes + self.injector.list_processes())
        for daemon in self._daemons:
            daemon.communicate()


class RayCluster(Cluster):
    """A head node and a worker node, each with one CPU, and with different GPU models."""

    def start_daemons(self):
        if not find_spec("ray"):
            pytest.skip('needs the "ray" extra')
        # Without this file, Ray queries the cloud providers' metadata addresses at start-up.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.env |= {
            "HOME": str(self.directory),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # stay on loopback
            "RAY_TMPDIR": str(self.directory),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_health_check_period_ms": "500",  # detect a dead node quickly
            "RAY_health_check_initial_delay_ms": "0",
        }
        self._node_manager = self.start_daemon(sys.executable, "-m", "tests.cluster.ray_nodes")
        self.overrides = ["executor=ray", f"cluster.address={self._send_command('add')}", "cluster.cpus=1"]

    def _send_command(self, command):
        address_file = self.directory / "address"
        address_file.write_text("")
        os.write(self._node_manager.stdin.fileno(), f"{command}\n".encode())
        wait_until(address_file.read_text, 120, self._node_manager)
        return address_file.read_text()

    def kill_node(self):
        step_processes = self.list_step_processes()
        self._send_command("kill")
        wait_until(lambda: not all(process.is_running() for process in step_processes), 60)

    def restore_node(self):
        self._send_command("add")

    def is_idle(self):
        return not self.list_step_processes()


class SlurmCluster(Cluster):
    """One node with two CPUs."""

    def start_daemons(self):
        self.env["PATH"] += ":/usr/sbin"
        programs = [shutil.which(name, path=self.env["PATH"]) for name in ("slurmctld", "slurmd", "munged")]
        if not (all(programs) and find_spec("submitit") and os.getuid() == 0):
            pytest.skip('needs root, the "slurm" extra, and Slurm with munge (see .ci/cluster)')
        if not is_loopback_host(socket.gethostname()):
            pytest.skip("Slurm listens on the hostname's address, and here that is not loopback")
        directory, (controller_port, node_port) = self.directory, find_free_ports(2)
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(secrets.token_bytes(128))
        for name in ("gpu0", "gpu1"):
            (directory / name).symlink_to("/dev/null")
        (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu[0-1]\n")
        (directory / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost=localhost(127.0.0.1)
            SlurmctldPort={controller_port}
            SlurmdPort={node_port}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            SlurmUser=root
            AuthInfo=socket={directory}/munge.socket
            StateSaveLocation={directory}/state
            SlurmdSpoolDir={directory}/spool
            SlurmctldPidFile={directory}/slurmctld.pid
            SlurmdPidFile={directory}/slurmd.pid
            MailProg=/bin/true
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            SlurmdParameters=config_overrides
            KillWait=1
            GresTypes=gpu
            NodeName=only NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000 Gres=gpu:2
            PartitionName=main Nodes=only Default=YES MaxTime=120
        """)
        self.env["SLURM_CONF"] = str(directory / "slurm.conf")
        self.overrides = ["executor=slurm", "cluster.cpus=1"]
        munge_options = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = self.start_daemon(
            "munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *munge_options
        )
        wait_until((directory / "munge.socket").exists, 30, munge)
        self.start_daemon("slurmctld", "-D")
        slurmd = self.start_daemon("slurmd", "-D", "-N", "only")
        wait_until(lambda: self.run_command("sinfo", "--noheader", "--format=%t") == "idle\n", 60, slurmd)

    def kill_node(self):
        self.run_command("scontrol", "update", "nodename=only", "state=down", "reason=test")
        wait_until(lambda: not self.list_step_processes(), 60)
        self.run_command("scontrol", "update", "nodename=only", "state=resume")

    def restore_node(self):
        pass  # kill_node has already resumed it

    def is_idle(self):
        return not self.list_step_processes() and not self.run_command("squeue", "--noheader")
