"""Runs the program under mpirun, on this machine or on hosts that are network namespaces."""

import contextlib
import ctypes
import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

from harness.program import PATIENCE, Server, command, environment, wait_until

IS_OPEN_MPI_4 = " 4." in subprocess.check_output(["mpirun", "--version"], text=True)
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--stdin", "none"]
UNBOUND = ["--bind-to", "none"]
# Only shared memory, so that Open MPI neither looks for fabrics nor listens beyond this machine.
LOCAL = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
if IS_OPEN_MPI_4:
    LOCAL += ["--mca", "oob_tcp_if_include", "lo"]  # Open MPI 5's launcher refuses the loopback.
SUBNET = "10.77.0"


def mpirun(ranks, *options):
    return [*MPIRUN, *UNBOUND, *LOCAL, *options, "-np", str(ranks)]


def run_apart(*commands):
    """Runs one rank of each of these commands, to the end."""
    # Open MPI 5.0.7 crashes on mpirun's own way to say this, "A : B".
    cases = (f"{rank}) exec {shlex.join(command(*one))};;" for rank, one in enumerate(commands))
    return subprocess.run(
        [
            *mpirun(len(commands)),
            "sh",
            "-c",
            f"case $OMPI_COMM_WORLD_RANK in {' '.join(cases)} esac",
        ],
        env=environment(None),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def cpu_seconds(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


class Cluster(Server):
    """A server under a launcher. Every rank must be gone when the block ends."""

    def __init__(self, launcher, model, *flags, env=None, fails=False):
        super().__init__(model, "--max-logprobs", -1, *flags, env=env)
        self._arguments = [*launcher, *self._arguments]
        self._fails = fails

    def __enter__(self):
        super().__enter__()
        self.pids = [int(pid) for pid in re.findall(r"rank \d+: process (\d+)", self.log)]
        return self

    def __exit__(self, kind, *details):
        self._session.close()
        try:
            if kind is None:
                if not self._fails:
                    os.kill(self.pids[0], signal.SIGTERM)
                assert (self.process.wait(PATIENCE) != 0) == self._fails, self.log
                wait_until(lambda: not any(map(is_running, self.pids)))
        finally:
            for pid in filter(is_running, self.pids):
                os.kill(pid, signal.SIGKILL)
            self.process.kill()
            self.process.wait()
            self._folder.cleanup()


def _ip(*arguments):
    return subprocess.check_output(["ip", *map(str, arguments)], text=True)


class Hosts:
    """Namespaces joined by a switch, and to nothing else. The calling thread is on the first."""

    def __init__(self, count, folder):
        self.switch, *self.names = (f"isoline-{os.getpid()}-{i}" for i in range(count + 1))
        self.addresses = [f"{SUBNET}.{i + 1}" for i in range(count)]
        self.agent = folder / "rsh"  # In place of ssh.
        self.agent.write_text(
            f'#!/bin/sh\nname=isoline-{os.getpid()}-"${{1##*.}}"; shift\n'
            'exec ip netns exec "$name" unshare --uts sh -c "hostname $name; $*"\n'
        )
        self.agent.chmod(0o755)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for name in [self.switch, *self.names]:
                _ip("netns", "add", name)
                stack.callback(self._remove, name)
            _ip("-n", self.switch, "link", "add", "name", "switch", "up", "type", "bridge")
            for i, (name, address) in enumerate(zip(self.names, self.addresses, strict=True)):
                peer = ["peer", "name", "eth0", "netns", name]
                _ip("-n", self.switch, "link", "add", f"port{i}", "type", "veth", *peer)
                _ip("-n", self.switch, "link", "set", f"port{i}", "up", "master", "switch")
                _ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
                for device in ["lo", "eth0"]:
                    _ip("-n", name, "link", "set", device, "up")
            home = stack.enter_context(Path("/proc/thread-self/ns/net").open())
            self._enter(stack.enter_context(Path("/run/netns", self.names[0]).open()))
            stack.callback(self._enter, home)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    @staticmethod
    def _remove(name):
        for pid in set(map(int, _ip("netns", "pids", name).split())):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        _ip("netns", "delete", name)

    @staticmethod
    def _enter(namespace):
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def mpirun(self):
        settings = {"plm_rsh_agent": self.agent, "pml": "ob1", "btl": "self,tcp"}
        options = [word for item in settings.items() for word in ["--mca", *map(str, item)]]
        options += ["--host", ",".join(self.addresses)]
        return [*MPIRUN, *options, "-np", str(len(self.names)), "--map-by", "node", *UNBOUND]

    def bytes_sent(self, host):
        (link,) = json.loads(_ip("-n", self.names[host], "-s", "-j", "link", "show", "eth0"))
        return link["stats64"]["tx"]["bytes"]

    def unplug(self, host):
        _ip("-n", self.switch, "link", "set", f"port{host}", "down")
