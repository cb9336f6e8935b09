"""Sets several ranks against one, checks the cost model on two, and projects it to four machines.

It runs in a network namespace of its own, whose loopback it can slow down.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from serving import BINARY, Server, serve

SHAPES = Path(__file__).parent / "shapes"
SHAPE = SHAPES / "qwen3-0.6b"
DUMMY = ["--load-format", "dummy"]
# As many exchanges as the shape itself, and next to nothing to compute or send.
THIN = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 128, "head_dim": 2}
SLOW_LINK = 25e6  # Bytes per second.
# Each machine's bytes per second from memory, and the network's seconds and bytes per second.
PROJECTIONS = {
    "200 GB/s, RDMA at 200 Gbit/s": (200e9, 5e-6, 25e9),
    "200 GB/s, TCP at 25 Gbit/s": (200e9, 50e-6, 3.1e9),
    "200 GB/s, TCP at 1 Gbit/s": (200e9, 150e-6, 0.125e9),
}


def mpirun(ranks: int, transport: str) -> list[str]:
    command = f"mpirun --allow-run-as-root --oversubscribe --bind-to none -np {ranks}"
    command += f" --mca pml ob1 --mca btl self,{transport} --mca btl_tcp_if_include lo"
    return f"{command} --mca oob_tcp_if_include lo".split()


SETUPS = {
    "one rank": (["-tp", "1"], []),
    "one process": (["-tp", "2"], []),
    "eight in one process": (["-tp", "8"], []),
    "MPI, shared memory": ([], mpirun(2, "vader")),
    "MPI, TCP": ([], mpirun(2, "tcp")),
}
TESTS: dict[str, Callable[[Server], float]] = {
    "Prefill 512": lambda server: server.prefill_rate(512),
    "Decode": lambda server: server.decode_rate(1, 1, 32),
    "16 sequences": lambda server: server.decode_rate(16, 1, 8),
}


def ranks_of(shape: Path, *flags: str) -> list[dict[str, int]]:
    report = subprocess.check_output([BINARY, "inspect", shape, *DUMMY, "--json", *flags])
    return list(json.loads(report)["ranks"])


@contextmanager
def all_setups(*flags: str) -> Iterator[dict[str, Server]]:
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(serve(SHAPE, *DUMMY, *own, *flags, launcher=launcher))
            for name, (own, launcher) in SETUPS.items()
        }


def interleaved(
    servers: dict[str, Server], test: Callable[[Server], float], rounds: int
) -> dict[str, list[float]]:
    """After a round to warm up."""
    rates = [{name: test(server) for name, server in servers.items()} for _ in range(1 + rounds)]
    return {name: [each[name] for each in rates[1:]] for name in servers}


def compare(servers: dict[str, Server], rounds: int) -> None:
    for label, test in TESTS.items():
        rates = interleaved(servers, test, rounds)
        alone = rates.pop("one rank")
        print(f"{label}: one rank makes {statistics.median(alone):.1f} tokens/s")
        for name, own in rates.items():
            shares = [a / b for a, b in zip(own, alone, strict=True)]
            spread = f"{min(shares):.0%} to {max(shares):.0%}"
            print(f"  {name}: {statistics.median(shares):.0%} ({spread})", flush=True)


def extra_seconds(
    servers: dict[str, Server], test: Callable[[Server], float], rounds: int
) -> dict[str, float]:
    """What each setup adds to one rank's time for a token."""
    rates = interleaved(servers, test, rounds)
    alone = rates.pop("one rank")
    return {
        name: statistics.median(1 / a - 1 / b for a, b in zip(own, alone, strict=True))
        for name, own in rates.items()
    }


def check_model(servers: dict[str, Server], rounds: int, flags: list[str]) -> None:
    ranks = ranks_of(SHAPE, "-tp", "2", *flags)
    exchanges = ranks[0]["exchanges_per_token"]
    with all_setups("--hf-overrides", json.dumps(THIN), "--threads", "1", *flags) as thin:
        waits = extra_seconds(thin, lambda server: server.decode_rate(1, 1, 200), rounds)
    for name, seconds in waits.items():
        print(f"An exchange in {name}: {seconds / exchanges * 1e6:.1f} us")

    pair = {name: servers[name] for name in ["one rank", "MPI, TCP"]}
    step = 1 / statistics.median(TESTS["Decode"](pair["one rank"]) for _ in range(rounds))
    for rate in [None, 4 * SLOW_LINK, SLOW_LINK]:
        if rate:
            shape = f"tc qdisc replace dev lo root tbf rate {8 * rate:.0f} burst 1600 limit 9000000"
            subprocess.run(shape.split(), check=True)
        # Both directions share the one queue.
        sending = sum(each["bytes_per_token"] for each in ranks) / rate if rate else 0
        predicted = step + waits["MPI, TCP"] + sending
        measured = step + extra_seconds(pair, TESTS["Decode"], rounds)["MPI, TCP"]
        link = f"{rate * 8e-6:.0f} Mbit/s" if rate else "full speed"
        print(f"A token over TCP at {link}: {measured * 1e3:.1f} ms; model {predicted * 1e3:.1f}")
    subprocess.run(["tc", "qdisc", "delete", "dev", "lo", "root"], check=True)


def report_memory(flags: list[str]) -> None:
    with serve(SHAPE, *DUMMY, *flags, launcher=mpirun(4, "vader")) as server:
        server.decode_rate(1, 1, 4)
        for rank, pid, weights in re.findall(r"rank (\d): process (\d+).*, (.+) of w", server.log):
            peak = Server(int(pid), 0, 0, "").peak_memory()
            print(f"Rank {rank} of 4: {weights} of weights, in a peak of {peak / 2**20:.0f} MiB")


def project() -> None:
    shape = SHAPES / "qwen3.5-397b-a17b"
    for degrees in ["-tp 4", "-pp 4"]:
        ranks = ranks_of(shape, "--kv-cache-dtype", "fp8", *degrees.split())
        print(f"{shape.name}, {degrees}: {ranks}")
        # Ranks of one stage work at once, and stages one after another.
        over = max if degrees == "-tp 4" else sum
        for label, (memory, latency, network) in PROJECTIONS.items():
            seconds = over(
                each["read_per_token"] / memory
                + each["exchanges_per_token"] * latency
                + each["bytes_per_token"] / network
                for each in ranks
            )
            print(f"  {label}: {1 / seconds:.1f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments, flags = parser.parse_known_args()
    if not arguments.inside:
        apart = ["unshare", "--net", "--map-root-user"]
        os.execvp(apart[0], [*apart, sys.executable, *sys.argv, "--inside"])
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "1500"], check=True)

    with all_setups(*flags) as servers:
        compare(servers, arguments.rounds)
        check_model(servers, arguments.rounds, flags)
    report_memory(flags)
    project()


if __name__ == "__main__":
    main()
