"""Compiles programs for an NVIDIA GPU with JAX's plug-in, which needs no device for that."""

import collections
import hashlib
import os
import re
import subprocess
import sys

from harness.accelerator import CACHE
from harness.program import BUILD, ROOT, environment

_REQUIREMENTS = ROOT / "tests/plugin/cuda-requirements.txt"
# An H100 SXM, by NVIDIA's published figures.
_GPU = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info { major: 9 }
    gpu_device_info {
      cuda_compute_capability { major: 9 }
      core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
      threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
      registers_per_block_limit: 65536  registers_per_core_limit: 65536
      shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
      shared_memory_per_core: 233472  l2_cache_size: 52428800
      device_memory_size: 85899345920  memory_bandwidth: 3350000000000
    }
"""


def _packages():
    """Installs them on first use, since they take 700 MB and only long tests want them."""
    folder = CACHE / f"cuda-{hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:12]}"
    if not folder.exists():
        draft = f"{folder}.{os.getpid()}"
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--target", draft]
        pip = [sys.executable, "-m", "pip", "install", *options, "--requirement", _REQUIREMENTS]
        subprocess.run(pip, check=True)
        os.rename(draft, folder)
    return folder


def cuda_failures(programs):
    """What the compiler says of those files that it cannot compile."""
    by_replicas = collections.defaultdict(list)
    for path in programs:
        groups = re.search(r"replica_groups = .*?tensor<1x(\d+)xi64>", path.read_text())
        by_replicas[groups[1] if groups else "1"].append(path)
    packages = _packages()
    start = [BUILD / "compile_for_cuda", packages / "jax_plugins/xla_cuda13/xla_cuda_plugin.so"]
    env = environment({"XLA_FLAGS": f"--xla_gpu_cuda_data_dir={packages / 'nvidia/cu13'}"})
    results = [
        subprocess.run([*start, _GPU, replicas, *paths], env=env, capture_output=True, text=True)
        for replicas, paths in by_replicas.items()
    ]
    return [result.stderr for result in results if result.returncode != 0]
