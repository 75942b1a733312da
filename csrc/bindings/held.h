// Native objects together with the Python arrays that they point into.
#pragma once

#include "bindings/array.h"
#include "runtime/decode_loop.h"

namespace sennit {

struct HeldBatch : Batch, Keeper {};

struct HeldDecodeLoop : DecodeLoop, Keeper {};

struct HeldPlan : Plan, Keeper {
  using Plan::Plan;
};

struct HeldMatrix : Matrix {
  Array storage;
};

}  // namespace sennit
