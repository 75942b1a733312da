# Checking each lane of the integer sums for overflow makes these files take minutes to compile.
# tests/kernels/test_quantized.py checks those sums at their extremes.
set_source_files_properties(csrc/kernels/block_tile.cpp csrc/kernels/span_dot.cpp csrc/kernels/span_plain.cpp
  csrc/kernels/amx/spans.cpp PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=signed-integer-overflow,shift)
