// How a thread prefetches the one stream of weights that it reads.
//
// A Xeon's core has few buffers for its own requests, and its L2 prefetcher follows each 4 KiB page apart. So
// the stream asks for the first halves of four pages in turn, and leaves their second halves to that
// prefetcher. That reads a quarter faster on Ice Lake. Other cores get every line in order.
//
// Zen 5 reads quantized weights a third faster if each line is asked for once, into L1, and further ahead.
// Float weights reach its bandwidth either way.
#pragma once

#include "core/ops.h"
#include "kernels/tile.h"

namespace sennit::SENNIT_ISA {

// Only AMD's cores get the kernels with AVX-512's bf16 dot product by default.
inline constexpr bool kIsForZen = kLanes == 16 && kHasBf16Dot && !kHasTiles;
inline constexpr bool kMayInterleave = kLanes == 16 && !kIsForZen;
inline constexpr int kInterleavedPages = 4, kSmallPageBytes = 4096;
inline constexpr int kWindowBytes = kInterleavedPages * kSmallPageBytes;
inline constexpr int kBytesPerRequest = 2 * kCacheLine;

SENNIT_INLINE bool interleaves_pages() { return kMayInterleave && is_intel(); }

// How far a stream prefetches ahead of itself: enough to cover the latency of memory.
constexpr int64_t stream_ahead(bool interleaves) { return interleaves ? kWindowBytes : 256 * kLanes; }
constexpr int64_t codes_ahead(bool interleaves) { return kIsForZen ? 8 << 10 : stream_ahead(interleaves); }

// The request that stands for the kBytesPerRequest around `place`.
SENNIT_INLINE const Byte* interleaved(const Byte* place) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(place) % kWindowBytes,
                  turn = offset / kBytesPerRequest;
  return place - offset + turn % kInterleavedPages * kSmallPageBytes + turn / kInterleavedPages * kCacheLine;
}

// Asks for the lines that start within these bytes.
SENNIT_INLINE void prefetch_once(const Byte* from, int bytes) {
  const int first = -reinterpret_cast<uintptr_t>(from) % kCacheLine;
  prefetch(from + first, bytes - first);
}

// Asks for a line of each page, once for every round of requests that starts within these bytes.
SENNIT_INLINE void prefetch_interleaved(const Byte* from, int bytes) {
  constexpr int kRoundBytes = kInterleavedPages * kBytesPerRequest;
  for (int64_t at = -reinterpret_cast<uintptr_t>(from) % kRoundBytes; at < bytes; at += kRoundBytes) {
    const Byte* first = interleaved(from + at);
    unroll<kInterleavedPages>(
        SENNIT_UNROLLED(page) { __builtin_prefetch(first + page * kSmallPageBytes, 0, 2); });
  }
}

}  // namespace sennit::SENNIT_ISA
