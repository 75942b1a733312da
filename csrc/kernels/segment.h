// Attention of a few queries over one segment of keys.
//
// Segments sit at fixed absolute positions. Each is computed on its own and merged into the running
// result in order, so a query's bits don't depend on which other queries or threads took part.
#pragma once

#include "core/ops.h"
#include "kernels/tile.h"

namespace sennit::SENNIT_ISA {

// A tile's scores and probabilities for this many keys, 18 KB, stay in L1.
inline constexpr int kSegmentKeys = 256;
inline constexpr int kSegmentPages = kSegmentKeys / kPageTokens;

struct Query {
  int first_key;
  int last_key;  // its own position, unless attention is bidirectional
  float slope;
  const float* bias;  // optional, by key
};

// The pages of one head in one segment, and what to prefetch while multiplying by them.
struct Segment {
  int first_key;
  const Byte* keys[kSegmentPages];
  const Byte* values[kSegmentPages];
  const Byte* next_keys[kSegmentPages];
};

// Rows of unnormalised results: [weighted values | a vector of partial weight sums | the largest score].
// The score is in base 2, and is minus infinity if the row has seen no key.
struct Partials {
  float* data;
  int width;

  SENNIT_INLINE static int64_t stride(int64_t width) { return width + 2 * kHalfPanel; }
  SENNIT_INLINE float* values(int64_t row) const { return data + row * stride(width); }
  SENNIT_INLINE float* weights(int64_t row) const { return values(row) + width; }
  SENNIT_INLINE float& largest(int64_t row) const { return values(row)[width + kHalfPanel]; }
  SENNIT_INLINE Partials from(int64_t row) const { return {values(row), width}; }
  SENNIT_INLINE void prefetch_row() const { prefetch(data, stride(width) * sizeof(float)); }
};

struct QueryTile {
  const Byte* x;  // the queries in the tile's input dtype
  int64_t x_stride;
  const Query* queries;
  int rows;
  int index;  // of num_tiles that pass over the segment and share its prefetching
  int num_tiles;
};

void attend(const Attention& op, const QueryTile& tile, const Segment& segment, Partials out,
            Scratch scratch);

void merge(Partials total, Partials next, int rows);

}  // namespace sennit::SENNIT_ISA
