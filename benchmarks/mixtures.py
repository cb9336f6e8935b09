"""Compares isoline with a llama.cpp-like peer on a mixture of experts, in 4 bits.

The peer is timed by its llama-bench, which feeds random tokens. Its llama-batched-bench feeds one
token over and over, which would keep it on the same few experts.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from compare import TESTS, Peer, Test, compare, compare_at_depth
from peer_mixture import write_mixture
from serving import serve

# Repacked weights, huge pages, and the experts' gate and up projections as one.
SETTINGS = ((), ("-rtr", "1", "-thp", "1"), ("-rtr", "1", "-thp", "1", "-muge", "1"))

MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


class RandomTokenPeer(Peer):
    def sweep(self, shape: str, switches: tuple[str, ...]) -> Iterator[list[str]]:
        """That benchmark's switches take no value."""
        return super().sweep(shape, tuple(each for each in switches if each != "1"))

    def time(self, test: Test, switches: tuple[str, ...]) -> float:
        lengths = f"-p {0 if test.steps else test.prompt} -n {test.steps} -r 1 -o json"
        command = [str(self.program), "-m", str(self.model), "-t", str(self.threads)]
        result = subprocess.run(
            [*command, *lengths.split(), *switches],
            cwd=self.model.parent,
            capture_output=True,
            text=True,
            check=not switches,
        )
        if result.returncode != 0:
            return 0
        return float(result.stdout.rpartition('"avg_ts":')[2].partition(",")[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder of the peer's programs")
    parser.add_argument("shape", type=Path, help="a folder with the config of a mixture")
    parser.add_argument("--layers", type=int, help="fewer, so that both engines fit in memory")
    parser.add_argument("--vocabulary", type=int, help="fewer, to keep the head's share of a step")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--depth-rounds", type=int, default=0)
    parser.add_argument("--mxfp4", action="store_true", help="as gpt-oss is published")
    parser.add_argument(
        "--switches", action="append", default=[], help="one setting of the peer's, in place of all"
    )
    arguments = parser.parse_args()
    settings = tuple(tuple(each.split()) for each in arguments.switches) or SETTINGS
    program = arguments.peer.resolve() / "llama-bench"
    if not program.is_file():
        parser.error(f"{program} does not exist")
    config = json.loads((arguments.shape / "config.json").read_text())
    config["num_hidden_layers"] = arguments.layers or config["num_hidden_layers"]
    config["vocab_size"] = arguments.vocabulary or config["vocab_size"]
    if arguments.mxfp4:
        config["quantization_config"] = MXFP4

    print("| Tokens per second | isoline | Peer | Peer's switches | Ratio |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        write_mixture(config, folder / "model.gguf")
        os.sync()
        peer = RandomTokenPeer(program, folder / "model.gguf", arguments.threads, settings)
        flags = f"--load-format dummy --threads {arguments.threads} --max-num-seqs 1"
        flags += " --max-model-len 8192" + " --quantization int4" * (not arguments.mxfp4)
        with serve(folder, *flags.split()) as ours:
            for test in TESTS:
                if test.sequences == 1:
                    print(compare(test, ours, peer, arguments.rounds), flush=True)
            if arguments.depth_rounds:
                print(*compare_at_depth(ours, peer, arguments.depth_rounds), sep="\n")


if __name__ == "__main__":
    main()
