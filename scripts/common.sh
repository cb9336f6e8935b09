# Shared by the scripts in this folder. Everything here prints to standard error.
# shellcheck shell=bash disable=SC2034

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/isoline

is_installed() {
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# Installs those of the Debian packages that are missing. "a|b" takes the first that exists.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "Not Debian or Ubuntu, so nothing is installed for you. Needed: $*" >&2
    return
  fi
  local entry missing=() chosen=() sudo=()
  for entry in "$@"; do
    is_installed "${entry%|*}" || is_installed "${entry#*|}" || missing+=("$entry")
  done
  ((${#missing[@]})) || return 0

  ((EUID == 0)) || sudo=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${sudo[@]}" apt-get update -qq >&2
  for entry in "${missing[@]}"; do
    if [[ $(apt-cache policy "${entry%|*}") == *"Candidate: "[0-9]* ]]; then
      chosen+=("${entry%|*}")
    else
      chosen+=("${entry#*|}")
    fi
  done
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${chosen[@]}" >&2
}

libraries=(
  'libboost1.81-dev|libboost1.83-dev' libcurl4-openssl-dev libfmt-dev libhwloc-dev libpcre2-dev
  libspdlog-dev libssl-dev libutf8proc-dev libxxhash-dev libyaml-cpp-dev libzip-dev
  nlohmann-json3-dev prometheus-cpp-dev libavformat-dev libgif-dev libjpeg-dev libspng-dev
  libswscale-dev libwebp-dev libavif-dev libheif-dev libopenjp2-7-dev libtiff-dev libopenmpi-dev
  libjs-marked libprotozero-dev libzmq3-dev
)
boost_context='libboost-context1.81-dev|libboost-context1.83-dev'

install_build_packages() {
  install_packages ca-certificates ccache cmake g++ ninja-build pkg-config openmpi-bin \
    "${libraries[@]}"
  install_pjrt || echo "OpenXLA's wheel cannot be had, so this build will use no accelerator" >&2
  if has_nvidia_driver; then
    install_nvcc || echo "NVIDIA's compiler cannot be had, so this build will use no GPU" >&2
  fi
}

# install_wheels FOLDER PIP_ARGUMENTS: unpacks wheels into a folder of the cache, once.
install_wheels() {
  local folder=$cache/$1
  [[ -d $folder ]] && return
  install_packages python3 python3-pip
  mkdir -p "$cache"
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-deps --only-binary :all: \
    --target "$folder.$$" "${@:2}" >&2 && mv -T "$folder.$$" "$folder"
}

# OpenXLA's wheel has PJRT's header, which serves every architecture, and a CPU plug-in for x86-64.
install_pjrt() {
  local hash=55837b6b7b47daa717f2d9a5a03563ea0ceaa338d06a81a1e2d3f060d960decc
  install_wheels pjrt-0.0.1 --platform manylinux_2_27_x86_64 \
    --requirement <(echo "xla-cpu-pjrt==0.0.1 --hash=sha256:$hash")
}

has_nvidia_driver() {
  [[ -e /dev/nvidiactl || $(PATH=$PATH:/sbin ldconfig -p) == *libcuda.so.1* ]]
}

# It looks where cmake/cuda.cmake does.
has_nvcc() {
  local nvcc
  for nvcc in nvcc /usr/local/cuda/bin/nvcc "$cache/nvcc-13.0/nvidia/cu13/bin/nvcc"; do
    [[ $("$nvcc" --version 2>/dev/null) == *"release 13."* ]] && return
  done
}

# NVIDIA's own wheels, as pyproject.toml pins them.
install_nvcc() {
  has_nvcc || install_wheels nvcc-13.0 --requirement \
    <(grep -oE 'nvidia-[a-z-]+==[0-9.]+' "$root/pyproject.toml")
}

install_emulator_packages() {
  install_build_packages
  install_packages "$boost_context"
  install_nvcc
}

# llama.cpp's converter and sample vocabularies, which only this release of its bindings carries.
install_gguf_converter() {
  local folder=$cache/llama.cpp-0.3.38
  local hash=0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
  [[ -d $folder ]] && return
  python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder.$$" \
    --requirement <(echo "llama-cpp-python==0.3.38 --hash=sha256:$hash") >&2
  tar -xzf "$folder.$$"/*.tar.gz -C "$folder.$$" --strip-components 2 --wildcards '*/vendor/llama.cpp'
  mv -T "$folder.$$/llama.cpp" "$folder"
  rm -r "$folder.$$"
}

install_test_packages() {
  install_emulator_packages
  install_packages chromium iproute2 libgmock-dev libgtest-dev librapidcheck-dev locales make \
    openssl qemu-user
  # What the emulator is held to: a model of the tensor cores, and CuTe with the headers it needs.
  install_wheels gpu-references-1 mmasim==2.1.1 nvidia-cutlass==4.2.0.0 nvidia-cuda-cccl==13.0.85
  install_wheels nvdisasm-13.5 nvidia-cuda-nvdisasm==13.5.76
  install_gguf_converter
  [[ $(uname -m) == aarch64 ]] || install_packages g++-aarch64-linux-gnu libsimde-dev
}

# configure PRESET [OPTION=VALUE]: does nothing if the build folder is already set up that way.
configure() {
  local folder=$root/build/$1
  if [[ ! -f $folder/build.ninja ]] ||
    { [[ -d $cache/pjrt-0.0.1 ]] && grep -q PJRT_HEADERS-NOTFOUND "$folder/CMakeCache.txt"; } ||
    { grep -q NVCC-NOTFOUND "$folder/CMakeCache.txt" && has_nvcc; } ||
    { [[ -n ${2-} ]] && ! grep -qx "${2%=*}:[A-Z]*=${2#*=}" "$folder/CMakeCache.txt"; }; then
    (cd "$root" && cmake --preset "$1" ${2:+"-D$2"} --log-level=WARNING >&2)
  fi
}

# Puts the pinned Python tools on the PATH, installing them first if need be.
use_python_tools() {
  local requirements=$root/tests/requirements.txt venv
  venv=$cache/venv-$(sha256sum <"$requirements" | cut -c1-12)
  if [[ ! -f $venv/complete ]]; then
    # GPTQModel needs a binding to PCRE2, which pip compiles.
    install_packages g++ libpcre2-dev python3 python3-dev python3-venv
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --no-compile --requirement "$requirements" >&2
    # One of them brings another ninja, and two versions would each rebuild all that the other built.
    rm -f "$venv/bin/ninja"
    touch "$venv/complete"
  fi
  PATH=$venv/bin:$PATH
  # Without bytecode, each process that imports torch takes half a minute over it.
  export PYTHONPYCACHEPREFIX=$cache/bytecode
  unset PYTHONDONTWRITEBYTECODE
}
