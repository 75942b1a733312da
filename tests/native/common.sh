# Sourced by the native checks, from the project's root and with the virtual environment on PATH.
set -euo pipefail

checks=$PWD/build/native
host_packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OPENBLAS_NUM_THREADS=1 SENNIT_REFERENCES=$checks/references
if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi

# build_package FOLDER [CMAKE OPTION...] leaves an importable sennit in FOLDER/package.
# Only the kernels are optimised: the rest takes longer to compile than to run.
build_package() {
  local folder=$1
  shift
  cmake -S . -B "$folder/cmake" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
    -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" "$@"
  cmake --build "$folder/cmake" --parallel "$(nproc)" -- --quiet
  rm -rf "$folder/package" && mkdir "$folder/package"
  cp -rs "$PWD/src/sennit" "$folder/package"
  rm -f "$folder"/package/sennit/_native*.so  # one built in place would be imported first
  cp "$folder"/cmake/_native*.so "$folder/package/sennit/_native.so"
}

# The checkpoints that models.py loads. All checks share them until a file that shapes them changes.
write_references() (
  exec {lock}>"$checks/references.lock" && flock "$lock"  # two checks may run at once
  local ready=$SENNIT_REFERENCES/ready
  local sources=(tests/native/references.py tests/support src/sennit/{quantize,checkpoint,load,weights})
  if [[ -e $ready && -z $(find "${sources[@]}" -name '*.py' -newer "$ready") ]]; then return; fi
  rm -rf "$SENNIT_REFERENCES"
  python -m tests.native.references
  touch "$ready"
)
