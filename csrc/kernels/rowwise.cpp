// Kernels that work on one row at a time: norms, element-wise maps, rotary and gathers.
#include "kernels/kernels.h"

namespace sennit::SENNIT_ISA {

void run(const Norm& op, const Step& step, Team& team) {
  const int width = op.width, runs = op.x.columns / width;
  team.split(int64_t{step.num_rows} * runs, width, [=](int64_t item, Scratch scratch) {
    float* gated = scratch.take<float>(width);
    const int64_t row = item / runs, first = item % runs * width;
    const float* x = op.x.row<float>(row) + first;
    const auto gate = SENNIT_VECTOR(column, count) {
      return activate(op.gate_activation, load_floats(op.gate.row<float>(row), first + column, count));
    };
    if (op.gate && op.gate_first) {
      for_vectors(
          width, SENNIT_VECTOR(column, count) {
            store(gated + column, load_floats(x, column, count) * gate(column, count));
          });
      x = gated;
    }

    const int64_t first_weight = op.weight.columns == width ? 0 : first;
    Vec sum{}, squares{};
    if (op.center) for_vectors(width, SENNIT_VECTOR(column, count) { sum += load_floats(x, column, count); });
    const float mean = op.center ? sum_lanes(sum) / width : 0;
    for_vectors(
        width, SENNIT_VECTOR(column, count) {
          // In decoding, the last matmul has pushed the weight out of the caches.
          if (op.weight) __builtin_prefetch(op.weight.row<float>(0) + first_weight + column);
          const Vec value = first_lanes(load_floats(x, column, count) - mean, count, 0);
          squares = fma(value, value, squares);
        });
    const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + op.epsilon);

    for_vectors(
        width, SENNIT_VECTOR(column, count) {
          Vec value = (load_floats(x, column, count) - mean) * scale;
          if (op.weight) value *= load_floats(op.weight.row<float>(0), first_weight + column, count);
          if (op.bias) value += load_floats(op.bias.row<float>(0), first_weight + column, count);
          if (op.gate && !op.gate_first) value *= gate(column, count);
          if (op.accumulate) value += load_as(op.out.row(row), op.out.dtype, first + column, count);
          store_as(op.out.row(row), op.out.dtype, first + column, value, count);
        });
  });
}

void run(const Map& op, const Step& step, Team& team) {
  const bool is_spread = op.factor && op.factor.columns < op.x.columns;
  const int64_t runs = is_spread ? op.factor.columns : 1, width = op.x.columns / runs;
  team.split(step.num_rows * runs, width, [=](int64_t item) {
    const int64_t row = is_spread ? item / runs : item, run = item - row * runs;
    for_vectors(
        width, SENNIT_VECTOR(offset, count) {
          const int64_t column = run * width + offset;
          const Vec x = load_as(op.x.row(row), op.x.dtype, column, count);
          Vec value = activate(op.activation, x * op.input_scale) * op.scale;
          if (op.factor) {
            const float* factor = op.factor.row<float>(row);
            value *= is_spread ? splat(factor[run]) : load_floats(factor, column, count);
          }
          if (op.weight) value *= load_floats(op.weight.row<float>(0), column, count);
          if (op.accumulate) value += load_as(op.out.row(row), op.out.dtype, column, count);
          store_as(op.out.row(row), op.out.dtype, column, value, count);
        });
  });
}

void run(const AddSquares& op, const Step& step, Team& team) {
  team.split(ceil_div(op.x.columns, kLanes), step.num_rows * kLanes, [&](int64_t item) {
    const int64_t column = item * kLanes, count = op.x.columns - column;
    Vec sum = load_floats(op.out.row<float>(0), column, count);
    for (int row = 0; row < step.num_rows; ++row) {
      const Vec x = load_as(op.x.row(row), op.x.dtype, column, count);
      sum += x * x;
    }
    store_floats(op.out.row<float>(0), column, sum, count);
  });
}

void run(const RotaryTable& op, const Step& step, Team& team) {
  const int64_t half = op.frequencies.columns;
  constexpr int kAngleFloats = 128;  // that vector code handles in the time of a sine and a cosine
  team.split(step.num_rows, half * kAngleFloats, [&](int64_t row) {
    float* out = op.out.row<float>(row);
    for (int64_t i = 0; i < half; ++i) {
      // Models are trained with the angle rounded to fp32.
      const double angle = float(step.positions[row]) * op.frequencies.row<float>(0)[i];
      out[i] = float(__builtin_cos(angle)) * op.scale;
      out[half + i] = float(__builtin_sin(angle)) * op.scale;
    }
  });
}

void run(const TemperatureTable& op, const Step& step, Team& team) {
  team.split(step.num_rows, 1, [&](int64_t row) {
    const double periods = __builtin_floorf(float(step.positions[row] + op.shift) / op.period);
    *op.out.row<float>(row) = 1 + op.scale * float(__builtin_log1p(periods));
  });
}

void run(const Rotate& op, const Step& step, Team& team) {
  const int64_t half = op.table.columns / 2;
  team.split(step.num_rows, op.x.columns, [=](int64_t row) {
    const float *cosines = op.table.row<float>(row), *sines = cosines + half;
    for (int64_t first = 0; first < op.x.columns; first += op.head_dim) {
      float* head = op.x.row<float>(row) + first;
      if (op.interleaved) {
        for (int64_t i = 0; i < half; ++i) {
          const float a = head[2 * i], b = head[2 * i + 1];
          head[2 * i] = a * cosines[i] - b * sines[i];
          head[2 * i + 1] = b * cosines[i] + a * sines[i];
        }
        continue;
      }
      for_vectors(
          half, SENNIT_VECTOR(column, count) {
            const Vec a = load_floats(head, column, count), b = load_floats(head + half, column, count);
            const Vec cosine = load_floats(cosines, column, count), sine = load_floats(sines, column, count);
            store_floats(head, column, fma(a, cosine, -b * sine), count);
            store_floats(head + half, column, fma(b, cosine, a * sine), count);
          });
    }
  });
}

void run(const GatherPicked& op, const Step& step, Team& team) {
  if (step.picked.size == 0) return;
  team.split(step.picked.size, op.x.columns, [&](int64_t row) {
    std::memcpy(op.out.row(row), op.x.row(step.picked.entries[row]), op.x.columns * size_of(op.x.dtype));
  });
}

void run(const GatherOutputs& op, const Step& step, Team& team) {
  team.split(step.num_rows, op.x.columns, [&](int64_t row) {
    std::memcpy(op.out.row(row), op.x.row(step.outputs[row].row), op.x.columns * size_of(op.x.dtype));
  });
}

void run(const StoreRows& op, const Step& step, Team& team) {
  for (const Tap* tap = step.taps; tap < step.taps + step.num_taps; ++tap) {
    if (tap->point != op.point) continue;
    const Sequence& sequence = step.sequences[tap->sequence];
    team.split(sequence.num_rows, op.x.columns, [&](int64_t row) {
      const int64_t token = sequence.start % kPageTokens + row, page = token / kPageTokens;
      if (page >= tap->pages.size || tap->pages.entries[page] < 0) return;
      std::memcpy(op.pages.row<float>(tap->pages.entries[page]) + token % kPageTokens * op.x.columns,
                  op.x.row(sequence.first_row + row), op.x.columns * sizeof(float));
    });
  }
}

}  // namespace sennit::SENNIT_ISA
