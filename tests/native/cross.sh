#!/usr/bin/env bash
# cross.sh aarch64|s390x [PYTEST OPTION...]
# Cross-compiles the module and runs the tests under qemu, on Debian's Python for that machine.
source tests/native/common.sh
machine=$1
shift
folder=$checks/$machine root=$checks/$machine/root
libraries=$root/usr/lib/$machine-linux-gnu
source tests/native/debian.sh

cat >"$folder/python" <<END
#!/bin/sh
exec qemu-$machine -L "$root" -E LD_LIBRARY_PATH="$libraries/blas:$libraries/lapack" "$root/usr/bin/python3" "\$@"
END
chmod +x "$folder/python"

build_package "$folder" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR="$machine" \
  -DCMAKE_CXX_COMPILER="$machine-linux-gnu-g++" -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DSENNIT_KERNEL_OPTIONS=-O3 -DPython_EXECUTABLE="$folder/python" -DPython_INCLUDE_DIR="$(python_headers)"

write_references

# run_on CPU "INSTRUCTION SET..." [PYTEST OPTION...]
run_on() {
  QEMU_CPU=$1 SENNIT_EXPECTED_ISAS=$2 \
    PYTHONPATH=$folder/package:$root/wheels:$root/usr/lib/python3/dist-packages:$host_packages \
    "$folder/python" -m pytest -q -p no:cacheprovider tests/native/{emulated,models}.py tests/kernels "${@:3}"
}

if [[ $machine == s390x ]]; then
  run_on max portable "$@"
else
  # The Cortex-A72 would trap on any dot product, and the Cortex-A76 on that of bf16 and on i8mm.
  run_on cortex-a72 "portable neon" -k "not (portable or saved_here)" "$@"
  run_on cortex-a76 "portable neon" -k "(neon and quantized and not (pages or search or long_rows)) or fastest" "$@"
  # SVE and pointer authentication are slow to emulate, and Sennit uses neither.
  run_on max,sve=off,pauth=off "portable neon neon_bf16" \
    -k "(neon_bf16 and not (float32_matches or saved_here or test_sample)) or fastest" "$@"
fi
