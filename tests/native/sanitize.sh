#!/usr/bin/env bash
# sanitize.sh address|thread [PYTEST OPTION...]
# Builds the module with sanitizers, and runs the tests on it. The first report ends the run.
source tests/native/common.sh
sanitizer=$1
shift
folder=$checks/$sanitizer
kernel_options=-O1 options=()

case $sanitizer in
  address)
    flags="-fsanitize=address,undefined -fno-sanitize-recover=all" runtime=libasan.so
    options=(-DSENNIT_AMX_MODEL=ON -DCMAKE_PROJECT_INCLUDE="$PWD/tests/native/sanitize.cmake")
    # These would check the closure of every unrolled lambda, which multiplies the time to compile.
    kernel_options+=";-fno-sanitize-address-use-after-scope;-fno-sanitize=null,alignment,object-size,pointer-overflow"
    tests=(tests/kernels tests/native/models.py)
    ;;
  thread)
    flags=-fsanitize=thread runtime=libtsan.so
    tests=(tests/kernels tests/native/models.py -k "not portable")
    ;;
  *) echo "error: the sanitizer is '$sanitizer'; expected address or thread" >&2; exit 2 ;;
esac

avx512=OFF
if [[ $sanitizer == address ]] && grep -qw avx512f /proc/cpuinfo; then avx512=ON; fi
build_package "$folder" -DCMAKE_CXX_COMPILER=g++ -DCMAKE_CXX_FLAGS="$flags -g1" \
  -DSENNIT_KERNEL_OPTIONS="$kernel_options" "${options[@]}" -DSENNIT_AVX512=$avx512 \
  -DPython_EXECUTABLE="$(command -v python)"
write_references

# Python frees little at exit, and some tests ask for more memory than there is.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS=halt_on_error=1
# The sanitizer must find libstdc++ at the start to follow exceptions. -S hides the installed sennit, and
# --capture=sys lets a report through.
LD_PRELOAD="$(g++ -print-file-name=$runtime) $(g++ -print-file-name=libstdc++.so)" \
  PYTHONPATH=$folder/package:$host_packages \
  python -S -m pytest -q -p no:cacheprovider --capture=sys "${tests[@]}" "$@"
