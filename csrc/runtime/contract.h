// Checks each op's shapes when it is recorded, and each step's indices before it runs, so that kernels
// can trust both.
#pragma once

#include <limits>
#include <map>
#include <vector>

#include "core/ops.h"

namespace sennit {

class Contract {
 public:
  Contract(const Kernels& kernels, int max_rows)
      : kernels_(kernels), max_tokens_(max_rows), max_rows_(max_rows) {}

  // Later ops of the body may run on only some of the step's rows.
  void begin_tail(const std::vector<Tensor>& carried);

  // Later ops run on slices of at most this many outputs.
  void begin_head(int max_outputs);

#define SENNIT_DECLARE(Op) void add(const Op& op);
  SENNIT_FOR_EACH_OP(SENNIT_DECLARE)
#undef SENNIT_DECLARE

  void check(const Step& step) const;
  bool needs_chunks() const { return !state_tracks_.empty(); }
  int max_tokens() const { return max_tokens_; }
  int num_logits() const { return num_logits_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }

 private:
  struct PagedTrack {
    int track;
    int64_t num_pages;
    int sliding;
    int chunk;
    bool operator==(const PagedTrack&) const = default;
  };

  struct BoundTrack {
    int track;
    PageLayout layout;
  };

  struct StateTrack {
    int track;
    int64_t num_sources;
    int64_t num_slots;
    bool operator==(const StateTrack&) const = default;
  };

  // Any float type, or float32 alone, with a row for each row of a step.
  void require_rows(const char* name, const Tensor& tensor, int64_t columns) const;
  void require_float32_rows(const char* name, const Tensor& tensor, int64_t columns) const;
  void require_pages(const Tensor& pages, const PageLayout& layout, int track, Window window);
  void require_layout(const PageLayout& layout) const;
  void require_bidirectional(const Attention& op);
  void require_states(const Tensor& states, int64_t floats, int track, const Tensor& sources = {});
  void require_body() const;
  void require_every_row() const;
  void require_places(const Tensor& places) const;
  void check_pages(const Sequence& sequence, int index) const;
  void check_bindings(const Sequence& sequence, int index) const;
  void check_states(const Sequence& sequence, int index) const;

  const Kernels& kernels_;
  int max_tokens_;
  int max_rows_;
  bool in_tail_ = false;
  bool in_head_ = false;
  bool needs_whole_sequences_ = false;
  int num_embeddings_ = std::numeric_limits<int>::max();
  int num_positions_ = std::numeric_limits<int>::max();
  int num_logits_ = 0;
  int pickable_rows_ = std::numeric_limits<int>::max();
  int max_picked_ = std::numeric_limits<int>::max();
  int64_t workspace_bytes_ = 0;
  std::vector<PagedTrack> paged_tracks_;
  std::vector<BoundTrack> bound_tracks_;
  std::vector<StateTrack> state_tracks_;
  std::map<int, int64_t> tap_pages_;  // by point
  Route route_{};                     // the latest, whose tables the ops after it can trust
};

}  // namespace sennit
