"""Runs clang-tidy on every file of a build, skipping those that passed and have not changed."""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The flags are GCC's, and libstdc++ 12 calls its own deprecated functions.
WAIVED = ["unknown-warning-option", "deprecated-declarations"]
GCC_ONLY = "-fvect-cost-model=dynamic"
# Since release 22 it skips the system's headers, which takes a third of the time.
TIDY = ["clang-tidy-22", "--quiet", *(f"--extra-arg=-Wno-{warning}" for warning in WAIVED)]


def fingerprint(entry: dict[str, str], settings: bytes) -> str:
    """Hashes the flags, the source and every header that it includes."""
    command = shlex.split(entry["command"])
    output = command.index("-o")
    del command[output : output + 2]
    rule = subprocess.check_output([*command, "-M"], cwd=entry["directory"], text=True)
    digest = hashlib.sha256(settings + entry["command"].replace(str(ROOT), "").encode())
    for name in shlex.split(rule.replace("\\\n", " "))[1:]:
        digest.update(Path(entry["directory"], name).read_bytes())
    return digest.hexdigest()


def check(entries: list[dict[str, str]], database: Path, cache: Path, settings: bytes) -> bool:
    """Checks one file, under each of the commands that compile it."""
    if (nearer := Path(entries[0]["file"]).with_name(".clang-tidy")).exists():
        settings += nearer.read_bytes()
    stamps = [cache / fingerprint(entry, settings) for entry in entries]
    if all(stamp.exists() for stamp in stamps):
        return True
    command = [*TIDY, "-p", str(database), entries[0]["file"]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    for stamp in stamps:
        stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of compile_commands.json")
    parser.add_argument("cache", type=Path, help="where passes are remembered")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    settings = (ROOT / ".clang-tidy").read_bytes() + " ".join(TIDY).encode()
    files: dict[str, list[dict[str, str]]] = {}
    commands = (arguments.build / "compile_commands.json").read_text()
    database = arguments.build / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(commands.replace(GCC_ONLY, ""))
    for entry in json.loads(commands):
        if Path(entry["file"]).resolve().is_relative_to(ROOT):  # Not nanobind's.
            files.setdefault(entry["file"], []).append(entry)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(
            pool.map(lambda each: check(each, database, arguments.cache, settings), files.values())
        )
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
