#include "projection.h"

namespace inc {

static void read_facts(const Kernels& kernels, const Projection& projection, const Panel& panel, int64_t first,
                       int64_t lanes, PanelFacts& facts) {
  kernels.widen(panel.headers, panel.scale_type, kPanel, facts.scales);
  std::copy_n(projection.totals + first, kPanel, facts.totals);
  std::fill_n(facts.biases, kPanel, 0.f);
  if (const Vector& bias = projection.linear.bias; bias.data) {
    kernels.widen(bias.data + first * size_of(bias.type), bias.type, lanes, facts.biases);
  }
  for (int lane = 0; panel.asymmetric && lane < kPanel; ++lane) facts.offsets[lane] = 128 - panel.zero(0, lane);
}

void project(const Kernels& kernels, Member& member, const Projection& projection, const Staged& x,
             const Output& output) {
  const Weight& weight = projection.linear.weight;
  alignas(64) float sums[kMaxRows * kPanel];
  member.share(weight.panels(), [&](int64_t index) {
    const int64_t first = index * kPanel, lanes = std::min<int64_t>(kPanel, weight.outputs - first);
    if (!projection.is_int8()) {
      multiply(kernels, projection.linear, index, x.blocks, sums);
      return kernels.emit(sums, x.blocks.rows, lanes, output.at(0, first));
    }
    const Panel panel(weight, index);
    PanelFacts facts;
    read_facts(kernels, projection, panel, first, lanes, facts);
    for (int64_t row = 0; row < x.whole.rows; row += kInt8TileRows) {
      const int64_t rows = std::min<int64_t>(kInt8TileRows, x.whole.rows - row);
      for (int64_t next = row; next < row + rows; ++next) {
        for (int lane = 0; lane < kPanel; lane += 16) __builtin_prefetch(output.at(next, first + lane).data, 1, 2);
      }
      kernels.int8.multiply(panel, facts, x.whole, row / kInt8TileRows, sums);
      kernels.emit(sums, rows, lanes, output.at(row, first));
    }
  });
}

// y [rows, outputs] from x [rows, inputs], for kToken and kStatic.
INC_EXPORT int inc_project(const Projection* projection, const float* x, float* y, int64_t rows, int threads) {
  return guarded([&] {
    const int64_t inputs = projection->inputs(), outputs = projection->outputs();
    if (rows * inputs * outputs < kSmallestThreadedWork) threads = 1;
    const Kernels& kernels = active_kernels();
    const Room* rooms = reserve_rooms(kernels, *projection, rows, threads);
    run_team(threads, [&](Member& member) {
      Chunks(rows, member.count).run(member, [&](Member& worker, int room, int64_t first, int64_t count) {
        const Staged staged = stage(kernels, worker, *projection, rooms[room], count, nullptr,
                                    [&](int64_t row, float*) { return x + (first + row) * inputs; });
        project(kernels, worker, *projection, staged, {y + first * outputs, outputs});
      });
    });
  });
}

const Room* reserve_rooms(const Kernels& kernels, const Projection& projection, int64_t rows, int threads) {
  thread_local std::vector<Room> rooms;
  if (rooms.size() < threads) rooms.resize(threads);
  for (int index = 0; index < threads; ++index)
    rooms[index].reserve(kernels, projection, Chunks::room(rows, index), threads);
  return rooms.data();
}

}  // namespace inc
