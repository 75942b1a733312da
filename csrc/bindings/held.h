// Native objects together with the Python arrays that they point into.
#pragma once

#include "bindings/array.h"
#include "runtime/plan.h"

namespace sennit {

struct HeldBatch : Batch, Keeper {};

struct HeldPlan : Plan, Keeper {
  using Plan::Plan;
};

struct HeldMatrix : Matrix {
  Array storage;
};

}  // namespace sennit
