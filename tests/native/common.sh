# Sourced by the native checks, from the project's root and with the virtual environment on PATH.
set -euo pipefail

checks=$PWD/build/native
host_packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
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
  cp "$folder"/cmake/_native*.so "$folder/package/sennit/_native.so"
}
