#!/usr/bin/env bash
# cross.sh aarch64|s390x [PYTEST OPTION...]
# Cross-compiles the module and runs the tests under qemu, on Debian's Python for that machine.
source tests/native/common.sh
machine=$1
shift
folder=$checks/$machine root=$checks/$machine/root
libraries=$root/usr/lib/$machine-linux-gnu

# apt keeps its state in the folder, so this needs no privileges and installs nothing on the host.
unpack_debian() {
  local architecture=$1 state=$folder/apt
  shift
  mkdir -p "$state"/{lists,archives}/partial && touch "$state/status"
  local apt=(apt-get -qq -o Dir::State::lists="$state/lists" -o Dir::State::status="$state/status"
    -o Dir::Cache="$state" -o Dir::Cache::archives="$state/archives" -o Debug::NoLocking=1
    -o APT::Architecture="$architecture" -o APT::Architectures="$architecture")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6 "$@"
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  rm -rf "$state"
}

# The versions that the host has. Packages of pure Python are imported from the host's own folder.
install_wheels() {
  python -m pip install --quiet --no-deps --no-compile --only-binary :all: --target "$root/wheels" \
    --python-version "$(python_version)" --platform={manylinux2014,manylinux_2_28}_"$machine" \
    $(python -c 'import importlib.metadata as m, sys; print(*(f"{n}=={m.version(n)}" for n in sys.argv[1:]))' "$@")
}

python_version() { readlink "$root/usr/bin/python3" | sed s/python//; }
python_headers() { echo "$root/usr/include/python$(python_version)"; }

# There is no wheel for s390x. This version still compiles against Debian 12's NumPy.
compile_ml_dtypes() {
  local source=$folder/ml_dtypes
  mkdir -p "$source"
  python -m pip download --quiet --no-deps --no-binary ml_dtypes --dest "$source" ml_dtypes==0.5.1
  tar -xf "$source"/*.tar.gz -C "$source" --strip-components 1
  ${CMAKE_CXX_COMPILER_LAUNCHER:-} "$machine-linux-gnu-g++" -std=c++17 -w -shared -fPIC -fvisibility=hidden \
    -DEIGEN_MPL2_ONLY -I"$source"{,/ml_dtypes,/third_party/eigen} -I"$(python_headers)" \
    -I"$root"/usr/lib/python3/dist-packages/numpy/{core,_core}/include -idirafter "$root/usr/include" \
    "$source"/ml_dtypes/_src/{dtypes,numpy}.cc -o "$source/ml_dtypes/_ml_dtypes_ext.so"
  mv "$source/ml_dtypes" "$root/wheels"
  rm -rf "$source"
}

if [[ ! $root/ready -nt $0 ]]; then
  rm -rf "$root"
  case $machine in
    aarch64) unpack_debian arm64; install_wheels ml_dtypes numpy safetensors tokenizers ;;
    s390x) unpack_debian s390x python3-numpy; install_wheels safetensors tokenizers; compile_ml_dtypes ;;
    *) echo "error: the machine is '$machine'; expected aarch64 or s390x" >&2; exit 2 ;;
  esac
  touch "$root/ready"
fi

cat >"$folder/python" <<END
#!/bin/sh
exec qemu-$machine -L "$root" -E LD_LIBRARY_PATH="$libraries/blas:$libraries/lapack" "$root/usr/bin/python3" "\$@"
END
chmod +x "$folder/python"

build_package "$folder" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR="$machine" \
  -DCMAKE_CXX_COMPILER="$machine-linux-gnu-g++" -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DSENNIT_KERNEL_OPTIONS=-O3 -DPython_EXECUTABLE="$folder/python" -DPython_INCLUDE_DIR="$(python_headers)"

export SENNIT_REFERENCES=$folder/references
python -m tests.native.references

# run_on CPU "INSTRUCTION SET..." [PYTEST OPTION...]
run_on() {
  QEMU_CPU=$1 SENNIT_EXPECTED_ISAS=$2 \
    PYTHONPATH=$folder/package:$root/wheels:$root/usr/lib/python3/dist-packages:$host_packages \
    "$folder/python" -m pytest -q -p no:cacheprovider tests/native/emulated.py "${@:3}"
}

if [[ $machine == s390x ]]; then
  run_on max portable tests/kernels "$@"
else
  # Each instruction set runs once, and neon on a CPU that would trap on a bf16 instruction.
  run_on cortex-a72 "portable neon" tests/kernels -k "not portable" "$@"
  run_on max "portable neon neon_bf16" tests/kernels -k "neon_bf16 or fastest" "$@"
fi
