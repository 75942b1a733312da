// The ops of a plan, as plain arguments, and the table of kernels that an instruction set provides.
#pragma once

#include "core/matrix.h"
#include "core/step.h"
#include "core/team.h"
#include "core/types.h"

namespace sennit {

// Writes `source`'s rows into a matrix, from output `first` on. `up` picks the half of a gated matrix.
struct Pack {
  Tensor source;
  Matrix matrix;
  int group;
  int first;
  bool up;
};

// Chooses the codes, scales and zeros that come closest to `source`, as BlockFormat defines them. A row of
// codes is in order, and int4 has the earlier of two in the low half of a byte. Each scale is exact in fp16.
struct Quantize {
  Tensor source;
  DType dtype;
  Tensor codes;
  Tensor scales;
  Tensor zeros;
  Tensor importance;  // optional: how much each input's squared error counts
  bool search;        // else the grid just spans the weights
};

// Pack, for rows in the form that Quantize writes, or in a type of GGUF's: see StoredRows.
struct PackBlocks {
  Tensor codes;
  Tensor scales;
  Tensor zeros;
  Matrix matrix;
  int group;
  int first;
  bool up;
};

// out = scale * table[token], or out += table[position] for learned positions.
struct Embed {
  Matrix table;
  Tensor out;
  float scale;
  bool add_positions;
};

// out (+)= scale * activation(x W + bias), times the up half if the matrix is gated.
// With `offsets`, group g takes rows offsets[g] to offsets[g + 1]. Without, each group takes all rows, and
// its columns of x and out are `x_step` and `out_step` after the previous group's.
struct Linear {
  Tensor x;
  Matrix matrix;
  Tensor out;
  Tensor bias;  // a row has every group's outputs, and a gated matrix has two rows
  Activation activation;
  float scale;
  bool accumulate;
  Tensor offsets;
  int x_step;
  int out_step;
  bool multiply;  // out *= the result
  Tensor places;  // for quantized experts: x has a row for each token, which goes to the rows that these name
};

// RMS or layer norm over each run of `width` columns. The weight and bias span one run or the whole row.
struct Norm {
  Tensor x;
  Tensor out;
  Tensor weight;
  Tensor bias;
  int width;
  float epsilon;
  bool center;
  Tensor gate;
  Activation gate_activation;
  bool gate_first;  // gate the input, not the result
  bool accumulate;
};

// out (+)= scale * activation(input_scale * x) * factor * weight. Each column of the factor applies to an
// equal run of x's. The weight is one row.
struct Map {
  Tensor x;
  Tensor out;
  Activation activation;
  float input_scale;
  float scale;
  Tensor factor;
  bool accumulate;
  Tensor weight;
};

// Adds the square of every row of x to the one row of `out`, in order.
struct AddSquares {
  Tensor x;
  Tensor out;
};

// out[row] = scale * [cos | sin](position * frequencies)
struct RotaryTable {
  Tensor frequencies;
  Tensor out;
  float scale;
};

// out[row] = 1 + scale * log(1 + floor((position + shift) / period)), a factor on queries.
struct TemperatureTable {
  Tensor out;
  float period;
  float scale;
  int shift;
};

// Rotates the first table.columns channels of each head in place.
struct Rotate {
  Tensor x;
  Tensor table;
  int head_dim;
  bool interleaved;
};

// `pages` has a row per page, and each sequence's table for `track` lists its pages. In this op and the
// next, absent pages mean the caller's own buffers, and `track` then counts the sequence's bindings.
struct WriteCache {
  Tensor keys;
  Tensor values;
  Tensor pages;
  PageLayout layout;
  int track;
};

struct Attention {
  Tensor queries;
  Tensor out;
  Tensor pages;
  PageLayout layout;
  int track;
  float scale;
  Window window;
  float softcap;
  Tensor slopes;    // ALiBi, per query head
  Tensor sinks;     // a logit without a value, per query head
  Tensor partials;  // room for split-KV; a sequence that doesn't fit stays whole
  // In place of pages: each sequence is whole in the step, and a row sees all its rows, the later ones too.
  Tensor keys;
  Tensor values;
};

// out = activation(bias + the sum over taps of tap times an earlier row); the last tap is the row's own.
// In this op and the next two, `states` has a row per slot, and `track` names a StateTable.
struct Convolve {
  Tensor x;
  Tensor out;
  Tensor taps;
  Tensor bias;
  Activation activation;
  Tensor states;
  int track;
};

// `gates` has a column per value head, or per key channel of each. They are log decays, or with `a_log`
// raw values for -exp(a_log) softplus(raw + dt_bias), or lower_bound sigmoid(exp(a_log) (raw + dt_bias)).
struct DeltaRule {
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor gates;
  Tensor betas;
  Tensor out;
  Tensor states;
  int track;
  int key_heads;
  int value_heads;
  float scale;
  bool normalize;  // queries and keys to unit length
  Tensor a_log;
  Tensor dt_bias;
  float lower_bound;
  float beta_range;  // unless zero, beta = beta_range * sigmoid(betas)
  bool packed;       // states are in the kernel's own order, not [head][key][value]
  Tensor sources;    // if present, the slots that sequences start from
  bool tiled_heads;  // value head j reads key head j % key_heads, and not that of its run
};

// The step is softplus(dt + dt_bias) within its limits. dt, dt_bias, a_log and skip have a column per head.
struct MambaScan {
  Tensor x;
  Tensor b;
  Tensor c;
  Tensor dt;
  Tensor out;
  Tensor states;
  int track;
  int groups;
  Tensor a_log;
  Tensor dt_bias;
  Tensor skip;
  float min_step;
  float max_step;
};

// Picks each row's experts, and copies the row of x into each one's run of `sorted`, if that is present.
// Expert e's run starts at offsets[e]. `places` and `weights` get a column per choice, best first.
struct Route {
  Tensor logits;
  Tensor x;
  Tensor sorted;
  Tensor offsets;
  Tensor places;
  Tensor weights;
  bool sigmoid;  // else softmax
  bool renormalize;
  float scale;
  Tensor bias;  // added to sigmoid scores for the choice, not for the weight
  int groups;
  int top_groups;
  bool weigh_inputs;
  int group_experts;     // a group is as good as this many of its best experts together
  float epsilon;         // added to the sum that renormalizes
  Tensor expert_scales;  // a last factor on each expert's weight
};

// out += scale * the sum over choices of weight * sorted[place]
struct Combine {
  Tensor sorted;
  Tensor places;
  Tensor weights;
  Tensor out;
  float scale;
};

// Copies the rows that the step's taps at `point` ask for. A page is kPageTokens plain rows of floats.
struct StoreRows {
  Tensor x;
  Tensor pages;
  int point;
};

// Copies the rows that the step has picked, to the start of `out`.
struct GatherPicked {
  Tensor x;
  Tensor out;
};

// Copies the rows that the step's outputs name.
struct GatherOutputs {
  Tensor x;
  Tensor out;
};

struct Sample {
  Tensor logits;
};

// Reads all of `memory`, or runs `rounds` of multiplications on registers: the machine's two limits.
struct Probe {
  Tensor memory;
  DType dtype;
  int64_t rounds;
  Tensor operations;  // receives the arithmetic operations in one round of one thread
  int pace;           // dependent multiplications after each two lines that it reads
};

// clang-format off
#define SENNIT_FOR_EACH_OP(X) \
  X(Pack) X(Quantize) X(PackBlocks) X(Embed) X(Linear) X(Norm) X(Map) X(RotaryTable) X(TemperatureTable) \
  X(Rotate) X(WriteCache) X(Attention) X(Convolve) X(DeltaRule) X(MambaScan) X(Route) X(Combine) \
  X(AddSquares) X(StoreRows) X(GatherPicked) X(GatherOutputs) X(Sample) X(Probe)
// clang-format on

// Whether the CPU sums products of bytes in vectors of this size: VNNI, or Arm's dot product. Integer sums
// are exact either way, so this doesn't make another instruction set.
bool has_byte_dot(int vector_bytes);
bool has_byte_matrices();  // likewise, Arm's i8mm
bool is_intel();

struct Kernels {
  const char* name;
  bool bf16_inputs;  // bf16 weights multiply bf16 activations, not fp32 ones
  int bf16_depth_multiple;
#define SENNIT_MEMBER(Op) void (*run_##Op)(const Op&, const Step&, Team&);
  SENNIT_FOR_EACH_OP(SENNIT_MEMBER)
#undef SENNIT_MEMBER

  SENNIT_INLINE DType input_dtype(DType weights) const {
    return weights == DType::kBFloat16 && bf16_inputs ? DType::kBFloat16 : DType::kFloat32;
  }
  SENNIT_INLINE int depth(DType weights, int inputs) const {
    if (is_quantized(weights)) return round_up(inputs, kBlockInputs);
    return round_up(inputs, weights == DType::kBFloat16 ? bf16_depth_multiple : 1);
  }
};

}  // namespace sennit
