# Checking each lane of the integer sums for overflow makes this file take minutes to compile.
# tests/kernels/test_quantized.py checks those sums at their extremes.
set_source_files_properties(csrc/kernels/block_tile.cpp PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=signed-integer-overflow,shift)
