// Attention: dividing queries and segments among threads.
#include "kernels/kernels.h"
#include "kernels/pages.h"
#include "kernels/segment.h"

namespace sennit::SENNIT_ISA {
namespace {

// Queries that pass over a segment while it is in L2. A multiple of every tile height.
constexpr int kBlockRows = 96;
// Sequences are split by segment until the work has about this many pieces per thread.
constexpr int kPiecesPerThread = 16;

// A run of one sequence's query rows for one KV head. Row r is token r / group and query head r % group.
struct Block {
  const Sequence* sequence;
  int head;
  int first_row;
  int num_rows;
};

// The work items of one sequence: (head, block), or (head, segment) if it is split.
struct Division {
  int64_t first_item;
  int items_per_head;
  int first_segment;
  float* partials;  // only if split
};

class BlockAttention {
 public:
  BlockAttention(const Attention& op, const Block& block, Scratch scratch)
      : op_(op),
        block_(block),
        group_(op.queries.columns / op.layout.key_dim / op.layout.heads),
        scratch_(scratch) {}

  // Returns the result of all segments.
  Partials attend_all() {
    load_queries();
    const Partials total = empty_partials();
    const Partials next{scratch_.take<float>(kTileRows * Partials::stride(width())), width()};
    for (int index = first_key() / kSegmentKeys; index <= last_key() / kSegmentKeys; ++index) {
      for_segment_tiles(index,
                        [&](const QueryTile& tile, int first, const Segment& segment, Scratch scratch) {
                          attend(op_, tile, segment, next, scratch);
                          merge(total.from(first), next, tile.rows);
                        });
    }
    return total;
  }

  void attend_one(int index, Partials out) {
    load_queries();
    for_segment_tiles(index, [&](const QueryTile& tile, int first, const Segment& segment, Scratch scratch) {
      attend(op_, tile, segment, out.from(first), scratch);
    });
  }

  Partials empty_partials() {
    const Partials partials{scratch_.take<float>(block_.num_rows * Partials::stride(width())), width()};
    for (int row = 0; row < block_.num_rows; ++row) partials.largest(row) = -kInfinity;
    return partials;
  }

  void write_output(Partials total) const {
    const int value_dim = op_.layout.value_dim;
    for (int row = 0; row < block_.num_rows; ++row) {
      float weight = sum_lanes(load(total.weights(row)));
      if (op_.sinks)
        weight += exp(splat(op_.sinks.row<float>(0)[query_head(row)] - total.largest(row) / kLog2E))[0];
      const float scale = 1 / weight;
      Byte* out = op_.out.row(block_.sequence->first_row + token(row));
      for_vectors(
          value_dim, SENNIT_VECTOR(channel, count) {
            // Adding zero settles the sign of a zero, which masked keys could otherwise flip.
            const Vec value = load(total.values(row) + channel) * scale + 0.0f;
            store_as(out, op_.out.dtype, query_head(row) * value_dim + channel, value, count);
          });
    }
  }

 private:
  int width() const { return op_.layout.value_width(); }
  int token(int row) const { return (block_.first_row + row) / group_; }
  int query_head(int row) const { return block_.head * group_ + (block_.first_row + row) % group_; }
  int first_key() const { return queries_[0].first_key; }
  int last_key() const { return queries_[block_.num_rows - 1].position; }

  const float* bias(int row) const {
    if (op_.pages) return nullptr;
    const Binding& binding = block_.sequence->bindings[op_.track];
    if (!binding.bias) return nullptr;
    const int64_t first = query_head(row) % binding.bias_heads * (binding.bias.rows / binding.bias_heads);
    return binding.bias.row<float>(first + binding.bias_row + token(row));
  }

  void load_queries() {
    const PageLayout& layout = op_.layout;
    const DType input = input_dtype(layout.dtype);
    const int depth = round_up(layout.key_depth, kLanes);
    x_stride_ = round_up(depth * size_of(input), kCacheLine) | kCacheLine;
    x_ = scratch_.take<Byte>(block_.num_rows * x_stride_);
    queries_ = scratch_.take<Query>(block_.num_rows);
    for (int row = 0; row < block_.num_rows; ++row) {
      const int position = block_.sequence->start + token(row), head = query_head(row);
      queries_[row] = {position, op_.window.first_key(position),
                       op_.slopes ? op_.slopes.row<float>(0)[head] : 0, bias(row)};
      const Byte* source = op_.queries.row(block_.sequence->first_row + token(row));
      for (int channel = 0; channel < depth; channel += kLanes) {
        const int count = layout.key_dim - channel;
        const Vec value =
            count > 0 ? load_as(source, op_.queries.dtype, head * layout.key_dim + channel, count) : Vec{};
        store_as(x_ + row * x_stride_, input, channel, value);
      }
    }
  }

  template <class Body>
  void for_segment_tiles(int index, Body body) const {
    const PageLayout& layout = op_.layout;
    const int first_page = first_key() / kPageTokens, last_page = last_key() / kPageTokens;
    const int next_head = least(block_.head + 1, layout.heads - 1);
    const Sequence& sequence = *block_.sequence;
    Scratch scratch = scratch_;
    Segment segment;
    segment.first_key = index * kSegmentKeys;
    for (int i = 0; i < kSegmentPages; ++i) {
      const int page = index * kSegmentPages + i, next = page + kSegmentPages;
      if (page < first_page || page > last_page) continue;
      const PageView view = read_page(op_, sequence, block_.head, page, scratch);
      segment.keys[i] = view.keys;
      segment.values[i] = view.values;
      segment.next_keys[i] = !op_.pages || layout.quantized ? view.keys
                             : next <= last_page
                                 ? page_data(op_, sequence, block_.head, next)
                                 : page_data(op_, sequence, next_head, least(first_page + i, last_page));
    }
    for_tiles(block_.num_rows, [&](int tile, int num_tiles, int first, int rows) {
      body(QueryTile{x_ + first * x_stride_, x_stride_, queries_ + first, rows, tile, num_tiles}, first,
           segment, scratch);
    });
  }

  const Attention& op_;
  const Block block_;
  const int group_;
  Scratch scratch_;
  Byte* x_ = nullptr;
  int64_t x_stride_ = 0;
  Query* queries_ = nullptr;
};

// Fills a division per sequence and one more for the end. Every thread arrives at the same answer.
bool divide(const Attention& op, const Step& step, int group, int threads, Division* divisions) {
  const auto num_keys = [&](const Sequence& sequence) {
    return int64_t{sequence.start} + sequence.num_rows - op.window.first_key(sequence.start);
  };
  double total_cost = 0;
  for (int i = 0; i < step.num_sequences; ++i) {
    total_cost += double(num_keys(step.sequences[i])) * step.sequences[i].num_rows * op.layout.heads;
  }
  int64_t num_items = 0, used = 0;
  for (int i = 0; i < step.num_sequences; ++i) {
    const Sequence& sequence = step.sequences[i];
    const int64_t rows = int64_t{sequence.num_rows} * group;
    const int first_segment = op.window.first_key(sequence.start) / kSegmentKeys;
    const int segments = (sequence.start + sequence.num_rows - 1) / kSegmentKeys + 1 - first_segment;
    const int64_t room = op.layout.heads * rows * segments * Partials::stride(op.layout.value_width());
    const bool is_heavy =
        double(num_keys(sequence)) * sequence.num_rows * threads * kPiecesPerThread > total_cost;
    if (threads > 1 && segments > 1 && rows <= kBlockRows && is_heavy && used + room <= op.partials.columns) {
      divisions[i] = {num_items, segments, first_segment, op.partials.row<float>(0) + used};
      used += room;
    } else {
      divisions[i] = {num_items, int(ceil_div(rows, kBlockRows)), 0, nullptr};
    }
    num_items += int64_t{divisions[i].items_per_head} * op.layout.heads;
  }
  divisions[step.num_sequences].first_item = num_items;
  return used > 0;
}

}  // namespace

void run(const Attention& op, const Step& step, Worker& worker) {
  const int heads = op.layout.heads, group = op.queries.columns / op.layout.key_dim / heads;
  const int width = op.layout.value_width();
  Scratch scratch = worker.scratch();
  Division* divisions = scratch.take<Division>(step.num_sequences + 1);
  const bool any_split = divide(op, step, group, worker.count(), divisions);

  int index = 0;
  worker.share(divisions[step.num_sequences].first_item, [&](int64_t item) {
    while (item < divisions[index].first_item) --index;
    while (item >= divisions[index + 1].first_item) ++index;
    const Division& division = divisions[index];
    const Sequence* sequence = step.sequences + index;
    item -= division.first_item;
    const int head = item / division.items_per_head, part = item % division.items_per_head;
    const int rows = sequence->num_rows * group;
    if (division.partials) {
      const Partials partials = Partials{division.partials, width}.from(item * rows);
      BlockAttention(op, {sequence, head, 0, rows}, scratch)
          .attend_one(division.first_segment + part, partials);
    } else {
      // Later blocks see more keys. Taking them first leaves the small ones to balance the threads.
      const int first = (division.items_per_head - 1 - part) * kBlockRows;
      BlockAttention attention(op, {sequence, head, first, int(least(kBlockRows, rows - first))}, scratch);
      attention.write_output(attention.attend_all());
    }
  });
  if (!any_split) return;

  worker.split(int64_t{step.num_sequences} * heads, [&](int64_t item) {
    const Division& division = divisions[item / heads];
    if (!division.partials) return;
    const Sequence* sequence = step.sequences + item / heads;
    const int head = item % heads, rows = sequence->num_rows * group;
    BlockAttention attention(op, {sequence, head, 0, rows}, scratch);
    const Partials total = attention.empty_partials();
    for (int64_t part = 0; part < division.items_per_head; ++part) {
      merge(total, Partials{division.partials, width}.from((head * division.items_per_head + part) * rows),
            rows);
    }
    attention.write_output(total);
  });
}

}  // namespace sennit::SENNIT_ISA
