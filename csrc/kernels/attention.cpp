// Attention: dividing queries and segments among threads.
#include "kernels/kernels.h"
#include "kernels/pages.h"
#include "kernels/segment.h"

namespace sennit::SENNIT_ISA {
namespace {

// Queries that pass over a segment while it is in L2. A multiple of every tile height.
constexpr int kBlockRows = 96;
// Without a cache each block stages the keys for itself, so blocks are taller.
constexpr int kBidirectionalBlockRows = 4 * kBlockRows;
// Sequences are split by segment until the work has about this many pieces per thread.
constexpr int kPiecesPerThread = 16;
// More rows than this give enough pieces, and their partial results would outweigh the keys.
constexpr int kMaxSplitRows = 4 * kBlockRows;
// Blocks shrink to this while some threads would have no piece at all. Each block reads the keys again.
constexpr int kLeastBlockRows = 3;
// Other cores wrote the segments' results, far apart, so a merge asks for them this many ahead.
constexpr int kMergeAhead = 4;

// A run of one sequence's query rows for one KV head. Row r is token r / group and query head r % group.
struct Block {
  const Sequence* sequence;
  int head;
  int first_row;
  int num_rows;
};

// The work items of one sequence are (head, block, segment). Unless it is split, one item takes all segments.
struct Division {
  int64_t first_item;
  int64_t first_merge;  // a split sequence has an item for each head and row in the phase that merges
  int block_rows;
  int blocks;
  int segments;
  int first_segment;
  float* partials;  // only if split: [head][segment][row]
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
    const int first_segment = first_key() / kSegmentKeys;
    attend_segment(first_segment, total);
    for (int index = first_segment + 1; index <= last_key() / kSegmentKeys; ++index) {
      for_segment_tiles(index,
                        [&](const QueryTile& tile, int first, const Segment& segment, Scratch scratch) {
                          attend(op_, tile, segment, next, scratch);
                          merge(total.from(first), next, tile.rows);
                        });
    }
    return total;
  }

  // A thread that has nothing after this segment leaves the next one's keys to whoever has.
  void attend_one(int index, Partials out, bool is_last) {
    fetches_next_ = !is_last;
    load_queries();
    if (index < first_key() / kSegmentKeys || index > last_key() / kSegmentKeys) {
      for (int row = 0; row < block_.num_rows; ++row) out.largest(row) = -kInfinity;
      return;
    }
    attend_segment(index, out);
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
  int last_key() const { return queries_[block_.num_rows - 1].last_key; }

  const float* bias(int row) const {
    if (op_.pages || op_.keys) return nullptr;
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
      queries_[row] = {op_.window.first_key(position), op_.keys ? block_.sequence->num_rows - 1 : position,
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

  void attend_segment(int index, Partials out) const {
    for_segment_tiles(index, [&](const QueryTile& tile, int first, const Segment& segment, Scratch scratch) {
      attend(op_, tile, segment, out.from(first), scratch);
    });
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
      segment.next_keys[i] = !op_.pages || layout.quantized || !fetches_next_ ? view.keys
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
  bool fetches_next_ = true;
};

// Fills a division per sequence and one more for the end. Returns the floats of their partial results.
int64_t divide(const Attention& op, const Step& step, int group, int threads, Division* divisions) {
  const int64_t heads = op.layout.heads;
  const auto cost = [&](const Sequence& sequence) {
    return (double(sequence.start) + sequence.num_rows - op.window.first_key(sequence.start)) *
           sequence.num_rows;
  };
  double total_cost = 0;
  for (int i = 0; i < step.num_sequences; ++i) total_cost += cost(step.sequences[i]);
  int64_t num_items = 0, num_merges = 0, used = 0;
  for (int i = 0; i < step.num_sequences; ++i) {
    const Sequence& sequence = step.sequences[i];
    const int64_t rows = int64_t{sequence.num_rows} * group;
    const double own_threads = threads == 1 ? 0 : threads * cost(sequence) / total_cost;
    const int first_segment = op.window.first_key(sequence.start) / kSegmentKeys;
    const int segments = (sequence.start + sequence.num_rows - 1) / kSegmentKeys + 1 - first_segment;
    const int64_t room = heads * rows * segments * Partials::stride(op.layout.value_width());
    Division division{num_items,     num_merges, op.keys ? kBidirectionalBlockRows : kBlockRows, 0, 1,
                      first_segment, nullptr};
    const auto count_items = [&] { return heads * ceil_div(rows, division.block_rows) * division.segments; };
    if (segments > 1 && rows <= kMaxSplitRows && count_items() < own_threads * kPiecesPerThread &&
        used + room <= op.partials.columns) {
      division.segments = segments;
      division.partials = op.partials.row<float>(0) + used;
      used += room;
      num_merges += heads * rows;
    }
    while (count_items() < own_threads && division.block_rows > kLeastBlockRows) division.block_rows /= 2;
    division.blocks = ceil_div(rows, division.block_rows);
    division.block_rows = division.partials ? ceil_div(rows, division.blocks) : division.block_rows;
    division.blocks = ceil_div(rows, division.block_rows);
    num_items += count_items();
    divisions[i] = division;
  }
  divisions[step.num_sequences] = {num_items, num_merges};
  return used;
}

// The last division whose `first` is at most `item`.
int find_division(const Division* divisions, int count, int64_t Division::* first, int64_t item) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (divisions[middle].*first <= item ? low : high) = middle;
  }
  return low;
}

}  // namespace

void run(const Attention& op, const Step& step, Team& team) {
  const int group = op.queries.columns / op.layout.key_dim / op.layout.heads, width = op.layout.value_width();
  Division* divisions = team.scratch().take<Division>(step.num_sequences + 1);
  const int64_t partial_floats = divide(op, step, group, team.count(), divisions);
  const Division& totals = divisions[step.num_sequences];

  team.share(totals.first_item, [&](int64_t item, Scratch scratch) {
    const int index = find_division(divisions, step.num_sequences, &Division::first_item, item);
    const Division& division = divisions[index];
    const Sequence* sequence = step.sequences + index;
    const bool is_last = ends_share(totals.first_item, item, team.count());
    item -= division.first_item;
    const int rows = sequence->num_rows * group, segment = item / division.blocks % division.segments;
    const int64_t head = item / division.blocks / division.segments;
    // Later blocks see more keys. Taking them first leaves the small ones to balance the threads.
    const int first = (division.blocks - 1 - item % division.blocks) * division.block_rows;
    BlockAttention attention(op, {sequence, int(head), first, int(least(division.block_rows, rows - first))},
                             scratch);
    if (!division.partials) return attention.write_output(attention.attend_all());
    const Partials partials{division.partials, width};
    attention.attend_one(division.first_segment + segment,
                         partials.from((head * division.segments + segment) * rows + first), is_last);
  });

  team.split(totals.first_merge, partial_floats / most(totals.first_merge, 1),
             [&](int64_t item, Scratch scratch) {
               const int index = find_division(divisions, step.num_sequences, &Division::first_merge, item);
               const Division& division = divisions[index];
               const Sequence* sequence = step.sequences + index;
               item -= division.first_merge;
               const int rows = sequence->num_rows * group, row = item % rows;
               const int64_t head = item / rows;
               BlockAttention attention(op, {sequence, int(head), row, 1}, scratch);
               const Partials total = attention.empty_partials(), partials{division.partials, width};
               const auto part = [&](int segment) {
                 return partials.from((head * division.segments + segment) * rows + row);
               };
               for (int segment = -kMergeAhead; segment < division.segments; ++segment) {
                 if (segment + kMergeAhead < division.segments) part(segment + kMergeAhead).prefetch_row();
                 if (segment >= 0) merge(total, part(segment), 1);
               }
               attention.write_output(total);
             });
}

}  // namespace sennit::SENNIT_ISA
