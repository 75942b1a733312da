#include "runtime/contract.h"

#include <algorithm>

#include "formats/stored.h"
#include "runtime/require.h"

namespace sennit {
namespace {

constexpr int kMaxWidth = 1 << 22;

bool is_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

void require_shape(const char* name, const Tensor& tensor, DType dtype, int64_t rows, int64_t columns) {
  require(tensor && tensor.dtype == dtype, name, " is missing or has the wrong dtype");
  require(tensor.rows >= rows && tensor.columns == columns, name, " is ", tensor.rows, " by ", tensor.columns,
          "; expected ", rows, " by ", columns);
}

void require_optional_floats(const char* name, const Tensor& tensor, int64_t rows, int64_t columns) {
  if (tensor) require_shape(name, tensor, DType::kFloat32, rows, columns);
}

template <class Op>
void require_place(const Op& op, int64_t rows) {
  require(op.group >= 0 && op.group < op.matrix.groups && op.first >= 0 &&
              op.first + rows <= op.matrix.outputs && (op.matrix.gated || !op.up),
          "the rows to pack lie outside the matrix");
}

}  // namespace

void Contract::begin_tail(const std::vector<Tensor>& carried) {
  require(!in_tail_ && !in_head_, "a plan has one tail, before its head");
  for (const Tensor& rows : carried) require_rows("a carried buffer", rows, rows.columns);
  route_ = {};  // its tables are for other rows
  in_tail_ = true;
}

void Contract::begin_head(int max_outputs) {
  require(max_outputs > 0 && !in_head_, "a plan has one head, for at least one output");
  max_rows_ = max_outputs;
  in_head_ = true;
}

void Contract::require_body() const {
  require(!in_head_, "this op needs the step's tokens, so it can't be in the head");
}

void Contract::require_every_row() const {
  require_body();
  require(!in_tail_, "this op stores something of every row, so it can't be in the tail");
}

void Contract::require_rows(const char* name, const Tensor& tensor, int64_t columns) const {
  require(is_float(tensor.dtype) && columns > 0 && columns <= kMaxWidth, name, " must hold rows of floats");
  require_shape(name, tensor, tensor.dtype, max_rows_, columns);
}

void Contract::require_float32_rows(const char* name, const Tensor& tensor, int64_t columns) const {
  require(tensor.dtype == DType::kFloat32, name, " must be float32");
  require_rows(name, tensor, columns);
}

void Contract::require_layout(const PageLayout& layout) const {
  require_body();
  require(layout.key_depth == kernels_.depth(layout.dtype, layout.key_dim),
          "the pages belong to another instruction set");
}

void Contract::require_bidirectional(const Attention& op) {
  const PageLayout& layout = op.layout;
  require_every_row();
  require_layout(layout);
  require(!op.pages && !layout.latent && !layout.quantized && !op.window.sliding && !op.window.chunk &&
              !op.slopes,
          "bidirectional attention takes plain keys and values, and no pages, window or slopes");
  require_rows("keys", op.keys, int64_t{layout.heads} * layout.key_dim);
  require_rows("values", op.values, int64_t{layout.heads} * layout.value_dim);
  needs_whole_sequences_ = true;
}

void Contract::require_pages(const Tensor& pages, const PageLayout& layout, int track, Window window) {
  require_layout(layout);
  require(track >= 0 && window.sliding >= 0 && window.chunk >= 0,
          "the track and the window can't be negative");
  if (!pages) {
    require(!layout.latent && !layout.quantized, "a caller's buffers hold plain keys and values");
    bound_tracks_.push_back({track, layout});
    return;
  }
  require_shape("pages", pages, DType::kBytes, 0, layout.bytes());
  const PagedTrack need{track, pages.rows, window.sliding, window.chunk};
  if (std::find(paged_tracks_.begin(), paged_tracks_.end(), need) == paged_tracks_.end())
    paged_tracks_.push_back(need);
}

void Contract::require_places(const Tensor& places) const {
  require(places && places.data == route_.places.data && places.stride == route_.places.stride,
          "places must come from the latest routing op");
  require_shape("places", places, DType::kInt32, max_rows_, route_.places.columns);
}

void Contract::require_states(const Tensor& states, int64_t floats, int track, const Tensor& sources) {
  require_every_row();
  require(states.dtype == DType::kFloat32 && states.columns == floats && track >= 0,
          "states must be rows of ", floats, " floats on a track");
  require_optional_floats("sources", sources, 0, floats);
  const StateTrack need{track, sources ? sources.rows : states.rows, states.rows};
  if (std::find(state_tracks_.begin(), state_tracks_.end(), need) == state_tracks_.end())
    state_tracks_.push_back(need);
}

void Contract::add(const Pack& op) {
  require(op.source && is_float(op.source.dtype) && op.source.columns == op.matrix.inputs,
          "the rows to pack must be floats, as wide as the matrix's inputs");
  require(is_float(op.matrix.dtype), "a quantized matrix takes blocks, not floats");
  require_place(op, op.source.rows);
}

void Contract::add(const Quantize& op) {
  require(op.source && is_float(op.source.dtype) && op.source.columns > 0,
          "the rows to quantize must be floats");
  require(op.dtype != DType::kGgml && op.codes.rows >= op.source.rows,
          "blocks are int8 or int4, with codes for each row");
  check_rows(find_type(op.dtype, false, {}), {op.codes, op.scales, op.zeros}, op.source.columns);
  require_optional_floats("importance", op.importance, 1, op.source.columns);
}

void Contract::add(const PackBlocks& op) {
  require(op.matrix.stored, "blocks are int8 or int4, or of a GGUF type");
  check_rows(*op.matrix.stored, {op.codes, op.scales, op.zeros}, op.matrix.inputs);
  require_place(op, op.codes.rows);
}

void Contract::add(const Embed& op) {
  require_body();
  require(!op.table.gated, "an embedding table can't be gated");
  require_float32_rows("out", op.out, op.table.inputs);
  int& bound = op.add_positions ? num_positions_ : num_embeddings_;
  bound = std::min(bound, op.table.outputs);
}

void Contract::add(const Linear& op) {
  const Matrix& matrix = op.matrix;
  require(matrix.depth == kernels_.depth(matrix.dtype, matrix.inputs),
          "the matrix belongs to another instruction set");
  require(op.x.dtype == kernels_.input_dtype(matrix.dtype), "x isn't in the matrix's input dtype");
  require(op.x_step >= 0 && op.out_step >= 0, "steps between groups can't be negative");
  require(op.offsets || matrix.groups == 1 || op.out_step >= matrix.outputs, "the groups' outputs overlap");
  const int64_t last_x = int64_t{matrix.groups - 1} * op.x_step;
  require_rows("x", op.x, last_x + matrix.inputs);
  if (is_quantized(matrix.dtype)) {
    require(op.x_step == 0, "the groups of a quantized matrix read the same columns of x");
    const int64_t rows = op.places ? max_rows_ * op.places.columns : op.x.rows;
    workspace_bytes_ =
        most(workspace_bytes_,
             (rows * ceil_div(matrix.inputs, kSpanInputs) + kRegisterRows - 1) * kInputSpanBytes);
  } else {
    require(op.x.stride >= (last_x + matrix.depth) * size_of(op.x.dtype),
            "the rows of x have no room for the padded depth");
  }
  require_rows("out", op.out, int64_t{matrix.groups - 1} * op.out_step + matrix.outputs);
  require_optional_floats("bias", op.bias, matrix.gated ? 2 : 1, int64_t{matrix.groups} * matrix.outputs);
  require(!op.places || (op.offsets && is_quantized(matrix.dtype)), "only quantized experts take places");
  if (!op.offsets) return;
  require(op.offsets.data == route_.offsets.data && matrix.groups == route_.logits.columns,
          "offsets must come from the latest routing op");
  if (op.places) require_places(op.places);
  require(least(op.places ? op.out.rows : op.x.rows, op.out.rows) >= max_rows_ * route_.places.columns,
          "x and out need a row for each choice of an expert");
}

void Contract::add(const Norm& op) {
  const int64_t columns = op.x.columns;
  require(op.width > 0 && columns % op.width == 0, "the width must divide the row");
  require_float32_rows("x", op.x, columns);
  require_rows("out", op.out, columns);
  require_optional_floats("weight", op.weight, 1, op.weight.columns == op.width ? op.width : columns);
  require_optional_floats("bias", op.bias, 1, op.weight.columns);
  require_optional_floats("gate", op.gate, max_rows_, columns);
}

void Contract::add(const Map& op) {
  require_rows("x", op.x, op.x.columns);
  require_rows("out", op.out, op.x.columns);
  const bool divides = op.factor.columns > 0 && op.x.columns % op.factor.columns == 0;
  require_optional_floats("factor", op.factor, max_rows_, divides ? op.factor.columns : op.x.columns);
  require_optional_floats("weight", op.weight, 1, op.x.columns);
}

void Contract::add(const AddSquares& op) {
  require_rows("x", op.x, op.x.columns);
  require_shape("out", op.out, DType::kFloat32, 1, op.x.columns);
}

void Contract::add(const RotaryTable& op) {
  require_body();
  require_shape("frequencies", op.frequencies, DType::kFloat32, 1, op.frequencies.columns);
  require_float32_rows("out", op.out, 2 * op.frequencies.columns);
}

void Contract::add(const TemperatureTable& op) {
  require_body();
  require_float32_rows("out", op.out, 1);
}

void Contract::add(const Rotate& op) {
  require(op.head_dim > 0 && op.x.columns % op.head_dim == 0 && op.table.columns <= op.head_dim,
          "x must hold whole heads, each at least as wide as the table");
  require_float32_rows("x", op.x, op.x.columns);
  require_float32_rows("table", op.table, op.table.columns / 2 * 2);
}

void Contract::add(const WriteCache& op) {
  require_every_row();
  require_pages(op.pages, op.layout, op.track, {.sliding = 1});
  require_rows("keys", op.keys, int64_t{op.layout.heads} * op.layout.key_dim);
  if (!op.layout.latent) require_rows("values", op.values, int64_t{op.layout.heads} * op.layout.value_dim);
}

void Contract::add(const Attention& op) {
  op.keys || op.values ? require_bidirectional(op) : require_pages(op.pages, op.layout, op.track, op.window);
  const int64_t heads = op.queries.columns / op.layout.key_dim;
  require(heads % op.layout.heads == 0, "there are ", heads, " query heads; expected a multiple of the ",
          op.layout.heads, " KV heads");
  require(op.softcap >= 0, "softcap can't be negative");
  require_rows("queries", op.queries, heads * op.layout.key_dim);
  require_rows("out", op.out, heads * op.layout.value_dim);
  require_optional_floats("slopes", op.slopes, 1, heads);
  require_optional_floats("sinks", op.sinks, 1, heads);
  require_optional_floats("partials", op.partials, 1, op.partials.columns);
}

void Contract::add(const Convolve& op) {
  const int64_t channels = op.x.columns;
  require(op.taps.rows >= 1 && op.taps.rows <= kMaxTaps, "the convolution has ", op.taps.rows,
          " taps; expected 1 to ", kMaxTaps);
  require_states(op.states, (op.taps.rows - 1) * channels, op.track);
  require_float32_rows("x", op.x, channels);
  require_float32_rows("out", op.out, channels);
  require_shape("taps", op.taps, DType::kFloat32, 1, channels);
  require_optional_floats("bias", op.bias, 1, channels);
}

void Contract::add(const DeltaRule& op) {
  const int64_t heads = op.value_heads;
  require(op.key_heads > 0 && heads > 0 && heads % op.key_heads == 0, "there are ", heads,
          " value heads; expected a multiple of the ", op.key_heads, " key heads");
  const int64_t key_dim = op.keys.columns / op.key_heads, value_dim = op.values.columns / heads;
  require(key_dim <= kMaxHeadDim, "the keys have ", key_dim, " channels; the limit is ", kMaxHeadDim);
  require_states(op.states, heads * key_dim * value_dim, op.track, op.sources);
  require_rows("queries", op.queries, op.key_heads * key_dim);
  require_rows("keys", op.keys, op.key_heads * key_dim);
  require_rows("values", op.values, heads * value_dim);
  require_rows("out", op.out, heads * value_dim);
  require_rows("gates", op.gates, op.gates.columns == heads ? heads : heads * key_dim);
  require_rows("betas", op.betas, heads);
  require_optional_floats("a_log", op.a_log, 1, heads);
  require_optional_floats("dt_bias", op.dt_bias, 1, op.gates.columns);
}

void Contract::add(const MambaScan& op) {
  const int64_t heads = op.dt.columns;
  require(op.groups > 0 && heads > 0 && heads % op.groups == 0, "there are ", heads,
          " heads; expected a multiple of the ", op.groups, " groups");
  const int64_t state_dim = op.b.columns / op.groups, channels = op.x.columns / heads * heads;
  require(state_dim <= kMaxHeadDim, "the state has ", state_dim, " channels; the limit is ", kMaxHeadDim);
  require_states(op.states, state_dim * channels, op.track);
  require_float32_rows("x", op.x, channels);
  require_float32_rows("out", op.out, channels);
  require_float32_rows("b", op.b, op.groups * state_dim);
  require_float32_rows("c", op.c, op.groups * state_dim);
  require_float32_rows("dt", op.dt, heads);
  for (const Tensor& values : {op.a_log, op.dt_bias, op.skip})
    require_shape("a parameter of the heads", values, DType::kFloat32, 1, heads);
}

void Contract::add(const Route& op) {
  const int64_t experts = op.logits.columns, top_k = op.places.columns;
  require(experts <= kMaxExperts, "there are ", experts, " experts; the limit is ", kMaxExperts);
  require(op.top_groups > 0 && op.top_groups <= op.groups && experts % op.groups == 0 && top_k > 0 &&
              top_k <= experts / op.groups * op.top_groups,
          "a token can't choose ", top_k, " of ", experts, " experts in ", op.top_groups, " of ", op.groups,
          " groups");
  require_float32_rows("logits", op.logits, experts);
  require_float32_rows("x", op.x, op.x.columns);
  if (op.sorted) require_rows("sorted", op.sorted, op.x.columns);
  require(!op.sorted || op.sorted.rows >= max_rows_ * top_k,
          "sorted needs a row for each choice of an expert");
  require_shape("offsets", op.offsets, DType::kInt32, 1, experts + 1);
  require_shape("places", op.places, DType::kInt32, max_rows_, top_k);
  require_float32_rows("weights", op.weights, top_k);
  require_optional_floats("bias", op.bias, 1, experts);
  require_optional_floats("expert_scales", op.expert_scales, 1, experts);
  route_ = op;
}

void Contract::add(const Combine& op) {
  require_places(op.places);
  require_float32_rows("out", op.out, op.out.columns);
  require_shape("sorted", op.sorted, DType::kFloat32, max_rows_ * op.places.columns, op.out.columns);
  require_optional_floats("weights", op.weights, max_rows_, op.places.columns);
}

void Contract::add(const StoreRows& op) {
  require_body();
  require_float32_rows("x", op.x, op.x.columns);
  require_shape("pages", op.pages, DType::kFloat32, 0, kPageTokens * op.x.columns);
  require(tap_pages_.emplace(op.point, op.pages.rows).second, "the plan already has tap point ", op.point);
}

void Contract::add(const GatherPicked& op) {
  require_every_row();
  require_shape("out", op.out, op.x.dtype, 0, op.x.columns);
  pickable_rows_ = least(pickable_rows_, op.x.rows);
  max_picked_ = least(max_picked_, op.out.rows);
}

void Contract::add(const GatherOutputs& op) {
  require(in_head_, "outputs exist only in the head");
  require_rows("out", op.out, op.out.columns);
  require_shape("x", op.x, op.out.dtype, max_tokens_, op.out.columns);
}

void Contract::add(const Sample& op) {
  require(in_head_ && num_logits_ == 0, "a plan samples once, in its head");
  require(op.logits.columns <= kMaxVocab, "the vocabulary has ", op.logits.columns, " entries; the limit is ",
          kMaxVocab);
  require_float32_rows("logits", op.logits, op.logits.columns);
  require(op.logits.stride >= round_up(op.logits.columns * 4, kCacheLine),
          "rows of logits must be padded to a cache line");
  num_logits_ = op.logits.columns;
}

void Contract::add(const Probe& op) {
  require(op.rounds >= 0 && op.memory.dtype == DType::kBytes, "a probe takes bytes and a count");
  require_shape("operations", op.operations, DType::kInt32, 1, 1);
}

}  // namespace sennit
