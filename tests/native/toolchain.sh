#!/usr/bin/env bash
# toolchain.sh clang|binutils [PYTEST OPTION...]
# Builds the module with clang, or with GCC and binutils 2.35, and runs the tests of the kernels on it.
source tests/native/common.sh
toolchain=$1
shift
folder=$checks/$toolchain

case $toolchain in
  clang) options=(-DCMAKE_CXX_COMPILER=clang++) ;;
  binutils)
    tools=$folder/tools/x86_64-conda-linux-gnu/bin
    [[ -d $tools ]] || micromamba create --quiet -y -p "$folder/tools" -c conda-forge binutils_impl_linux-64=2.35
    # Only its assembler: its linker can't read the libraries of a newer system.
    mkdir -p "$folder/assembler" && ln -sf "$tools/as" "$folder/assembler/as"
    "$(g++ -B"$folder/assembler" -print-prog-name=as)" --version | grep -F ' 2.35'
    options=(-DCMAKE_CXX_COMPILER=g++ -DCMAKE_CXX_FLAGS="-B$folder/assembler")
    ;;
  *) echo "error: the toolchain is '$toolchain'; expected clang or binutils" >&2; exit 2 ;;
esac

build_package "$folder" "${options[@]}" -DSENNIT_KERNEL_OPTIONS=-O3 -DPython_EXECUTABLE="$(command -v python)"
write_references
# -S hides the installed sennit.
PYTHONPATH=$folder/package:$host_packages \
  python -S -m pytest -q -p no:cacheprovider tests/kernels tests/native/models.py "$@"
