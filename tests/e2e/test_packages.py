"""The packages work away from the checkout. The Debian one needs root, for its chroot."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from harness.adapters import lora_flags
from harness.program import ROOT, Server, environment
from harness.python import ModuleServer, vllm_script

pytestmark = pytest.mark.long
# With the options of the usual build, the compiler's cache serves this one too.
LIKE_RELEASE = {"SKBUILD_CMAKE_DEFINE": "CMAKE_COMPILE_WARNING_AS_ERROR=ON", "CXX": "/usr/bin/c++"}


def output_of(*command, **options):
    result = subprocess.run(
        list(map(str, command)),
        env=environment(LIKE_RELEASE),
        capture_output=True,
        text=True,
        **options,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def package(kind):
    output_of(ROOT / "scripts/package", kind)
    suffix = {"wheel": "whl", "deb": "deb"}[kind]
    return max((ROOT / "dist").glob(f"*.{suffix}"), key=os.path.getmtime)


@pytest.fixture(scope="module")
def expected(tiny_checkpoint, tiny_adapters):
    with Server(tiny_checkpoint, *lora_flags(tiny_adapters)) as server:
        return [
            server.complete("Hello", model=name, max_tokens=256)["text"] for name in ("plain", None)
        ]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_it(source, tiny_checkpoint, tiny_adapters, expected, tmp_path):
    wanted = package("wheel") if source == "wheel" else f"git+file://{ROOT}"
    output_of(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    output_of(programs / "pip", "install", wanted)
    installed = json.loads(output_of(programs / "pip", "list", "--format", "json"))
    assert {each["name"] for each in installed} - {"pip", "setuptools"} == {"isoline", "tqdm"}

    script = vllm_script(tmp_path, tiny_checkpoint, tiny_adapters["plain"])
    assert json.loads(output_of(programs / "python", script, cwd=tmp_path)) == expected
    with ModuleServer(programs / "python", tiny_checkpoint) as server:
        assert server.complete("Hello", max_tokens=256)["text"] == expected[1]
    assert "qwen3" in output_of(programs / "isoline", "inspect", tiny_checkpoint)
    if source == "wheel":
        (module,) = (tmp_path / "venv").rglob("_native*.so")
        outside = re.findall(r"lib(\S+?)\.so\S* => /(?:usr/)?lib", output_of("ldd", module))
        assert set(outside) <= {"c", "m", "pthread", "resolv", "z", "gcc_s", "stdc++"}
        assert any("bundled/libcurl4" in name for name in zipfile.ZipFile(wanted).namelist())


def test_the_deb_serves_in_a_fresh_root(tiny_checkpoint, expected, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("a chroot needs root")
    sources = output_of("apt-get", "indextargets", "--format", "$(CODENAME) $(REPO_URI)")
    mirror = re.search(r"^bookworm (\S+)", sources, re.MULTILINE)[1]
    root = tmp_path / "root"
    output_of("debootstrap", "--variant=minbase", "bookworm", root, mirror)
    shutil.copy(package("deb"), root / "isoline.deb")
    shutil.copytree(tiny_checkpoint, root / "model")
    output_of("chroot", root, "apt-get", "install", "-y", "--no-install-recommends", "/isoline.deb")

    server = Server("/model", "--config", "/usr/share/doc/isoline/serve.yaml")
    enter = ["unshare", "--mount", f"--mount-proc={root}/proc", "chroot", str(root)]
    server._arguments[:1] = [*enter, "isoline"]
    with server:
        assert server.complete("Hello", max_tokens=256)["text"] == expected[1]
        assert "<title>isoline" in server.get("/").text
    unit = root / "usr/lib/systemd/system/isoline.service"
    unit.write_text(unit.read_text().replace("ExecStart=", f"ExecStart={root}/usr/bin/"))
    assert output_of("systemd-analyze", "verify", unit) == ""


def test_fish_and_zsh_complete():
    program = ROOT / "build/release/isoline"
    fish = f"source {ROOT}/packaging/isoline.fish; complete -C '{program} serve --max-num-s'"
    assert output_of("fish", "-c", fish).split() == ["--max-num-seqs"]
    zsh = f'compadd() {{ print -l -- "$@" }}; words=({program} serve) CURRENT=3 PREFIX=-'
    assert "--max-num-seqs" in output_of("zsh", "-c", f"{zsh}; source {ROOT}/packaging/isoline.zsh")
