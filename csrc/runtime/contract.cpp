#include "runtime/contract.h"

#include <algorithm>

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

}  // namespace

void Contract::begin_head(int max_outputs) {
  require(max_outputs > 0 && !in_head_, "a plan has one head, for at least one output");
  max_rows_ = max_outputs;
  in_head_ = true;
}

void Contract::require_body() const {
  require(!in_head_, "this op needs the step's tokens, so it can't be in the head");
}

void Contract::require_rows(const char* name, const Tensor& tensor, int64_t columns) const {
  require(is_float(tensor.dtype) && columns > 0 && columns <= kMaxWidth, name, " must hold rows of floats");
  require_shape(name, tensor, tensor.dtype, max_rows_, columns);
}

void Contract::require_float32_rows(const char* name, const Tensor& tensor, int64_t columns) const {
  require(tensor.dtype == DType::kFloat32, name, " must be float32");
  require_rows(name, tensor, columns);
}

void Contract::require_pages(const Tensor& pages, const PageLayout& layout, int track, Window window) {
  require_body();
  require_shape("pages", pages, DType::kBytes, 0, layout.bytes());
  require(layout.key_depth == kernels_.depth(layout.dtype, layout.key_dim),
          "the pages belong to another instruction set");
  require(track >= 0 && window.sliding >= 0 && window.chunk >= 0,
          "the track and the window can't be negative");
  const PagedTrack need{track, pages.rows, window.sliding, window.chunk};
  if (std::find(paged_tracks_.begin(), paged_tracks_.end(), need) == paged_tracks_.end())
    paged_tracks_.push_back(need);
}

void Contract::add(const Pack& op) {
  require(op.source && is_float(op.source.dtype) && op.source.columns == op.matrix.inputs,
          "the rows to pack must be floats, as wide as the matrix's inputs");
  require(op.group >= 0 && op.group < op.matrix.groups && op.first >= 0 &&
              op.first + op.source.rows <= op.matrix.outputs && (op.matrix.gated || !op.up),
          "the rows to pack lie outside the matrix");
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
  require(op.x.stride >= (last_x + matrix.depth) * size_of(op.x.dtype),
          "the rows of x have no room for the padded depth");
  require_rows("out", op.out, int64_t{matrix.groups - 1} * op.out_step + matrix.outputs);
  require_optional_floats("bias", op.bias, matrix.gated ? 2 : 1, matrix.outputs);
  require(!op.offsets, "offsets must come from a routing op");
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
  require_optional_floats("factor", op.factor, max_rows_, op.factor.columns == 1 ? 1 : op.x.columns);
}

void Contract::add(const RotaryTable& op) {
  require_body();
  require_shape("frequencies", op.frequencies, DType::kFloat32, 1, op.frequencies.columns);
  require_float32_rows("out", op.out, 2 * op.frequencies.columns);
}

void Contract::add(const Rotate& op) {
  require(op.head_dim > 0 && op.x.columns % op.head_dim == 0 && op.table.columns <= op.head_dim,
          "x must hold whole heads, each at least as wide as the table");
  require_float32_rows("x", op.x, op.x.columns);
  require_float32_rows("table", op.table, op.table.columns / 2 * 2);
}

void Contract::add(const WriteCache& op) {
  require_pages(op.pages, op.layout, op.track, {.sliding = 1});
  require_rows("keys", op.keys, int64_t{op.layout.heads} * op.layout.key_dim);
  if (!op.layout.latent) require_rows("values", op.values, int64_t{op.layout.heads} * op.layout.value_dim);
}

void Contract::add(const Attention& op) {
  require_pages(op.pages, op.layout, op.track, op.window);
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

void Contract::check(const Step& step) const {
  require(step.num_rows <= max_tokens_, "the step has ", step.num_rows, " tokens; the plan takes ",
          max_tokens_);
  for (int row = 0; row < step.num_rows; ++row) {
    require(step.tokens[row] >= 0 && step.tokens[row] < num_embeddings_, "token id ", step.tokens[row],
            " is outside the vocabulary");
    require(step.positions[row] < num_positions_, "position ", step.positions[row], " has no embedding");
  }
  for (int index = 0; index < step.num_sequences; ++index) {
    const Sequence& sequence = step.sequences[index];
    const int end = sequence.start + sequence.num_rows;
    for (const PagedTrack& need : paged_tracks_) {
      require(need.track < sequence.num_tables, "sequence ", index, " has no page table");
      const Table& table = sequence.tables[need.track];
      require(int64_t{table.size} * kPageTokens >= end, "sequence ", index, " has ", end, " tokens but only ",
              table.size, " pages");
      const int first_page = Window{need.sliding, need.chunk}.first_key(sequence.start) / kPageTokens;
      for (int page = first_page; page < ceil_div(end, kPageTokens); ++page) {
        require(table.entries[page] >= 0 && table.entries[page] < need.num_pages, "sequence ", index,
                " names page ", table.entries[page], "; the cache has ", need.num_pages);
      }
    }
  }
}

}  // namespace sennit
