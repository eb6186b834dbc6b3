// A linear layer with its own way of rounding inputs, as encoders and convolutions use it: many rows, all float32.
#pragma once

#include "linear.h"

namespace inc {

// Mirrored by kernels/library.py. All after `rounding` are for kToken and kStatic only.
struct Projection {
  Linear linear;
  Rounding rounding;
  const float* totals;       // [panels * kPanel], see PanelFacts.
  const float* multipliers;  // [inputs], or null.
  Grid grid;                 // For kStatic.
  SparseWeight sparse;       // If it has `starts`, the weight has no data of its own.

  bool is_int8() const { return rounding >= kToken; }
  bool is_sparse() const { return sparse.starts; }
  int64_t inputs() const { return linear.weight.inputs; }
  int64_t outputs() const { return linear.weight.outputs; }
};

// Rows in the form that one projection takes.
struct Staged {
  Activations blocks;
  Int8Rows whole;
  SparseRows sparse;
};

// Memory for up to kMaxRows staged rows.
class Room {
 public:
  void reserve(const Kernels& kernels, const Projection& projection, int64_t rows, int threads) {
    const Weight& weight = projection.linear.weight;
    if (!projection.is_int8()) return stage_.reserve(weight, projection.rounding, stage_room(rows, threads));
    codes_.reserve(projection.is_sparse() ? (2 * rows + kSparseRows) * sparse_width(weight)
                                          : (rows + kInt8TileRows) * weight.padded_inputs() * kernels.int8.code_bytes);
    facts_.reserve(rows);
  }

  Staged view(const Kernels& kernels, const Projection& projection, int64_t rows) const {
    const Weight& weight = projection.linear.weight;
    if (!projection.is_int8()) return {stage_.view(weight, projection.rounding, rows), {}};
    if (const int64_t width = sparse_width(weight); projection.is_sparse()) {
      return {{}, {}, {rows, width, codes_.data(), codes_.data() + rows * width, facts_.data()}};
    }
    return {{}, {rows, weight.spans(), kSpan * kernels.int8.code_bytes, codes_.data(), facts_.data()}};
  }

 private:
  static int64_t sparse_width(const Weight& weight) { return ceil_div(weight.inputs, 64) * 64; }

  Stage stage_;
  Scratch<uint8_t> codes_;
  Scratch<RowFacts> facts_;
};

// source(row, spare) returns a row's values, and may put them in `spare`: the member's own room for a padded row.
template <class Source>
Staged stage(const Kernels& kernels, Member& member, const Projection& projection, const Room& room, int64_t rows,
             float* spare, const Source& source) {
  const Staged x = room.view(kernels, projection, rows);
  const int64_t inputs = projection.inputs();
  if (!projection.is_int8()) {
    const auto fill = [&](const Activations&, int64_t row, float* to) {
      if (const float* values = source(row, to); values != to) std::copy_n(values, inputs, to);
    };
    return {stage_rows(kernels, member, x.blocks, inputs, spare, fill), {}};
  }
  // Two rows share a cache line.
  member.share(ceil_div(rows, 2), [&](int64_t pair) {
    for (int64_t row = 2 * pair; row < std::min(rows, 2 * pair + 2); ++row) {
      const float* values = source(row, spare);
      const Grid grid = projection.rounding == kStatic
                            ? projection.grid
                            : spanning(kernels.int8.find_range(values, projection.multipliers, inputs));
      if (projection.is_sparse()) {
        uint8_t* const codes = x.sparse.codes + row * x.sparse.width;
        x.sparse.facts[row] = kernels.sparse.round(values, projection.multipliers, inputs, grid, codes, kSpan);
      } else {
        x.whole.facts[row] =
            kernels.int8.round(values, projection.multipliers, inputs, grid, x.whole.row(row), x.whole.step());
      }
    }
  });
  if (const int64_t parts = x.sparse.width / 64) {
    member.share(ceil_div(rows, kernels.sparse.tile_rows) * parts,
                 [&](int64_t item) { kernels.sparse.turn(x.sparse, item / parts, item % parts * 64); });
  }
  return x;
}

// Writes the activation of x W^T + bias to `output`, or adds it there.
void project(const Kernels& kernels, Member& member, const Projection& projection, const Staged& x,
             const Output& output);

// How a team goes through many rows. With enough of them, each member takes chunks through all steps alone, and they
// stay in its own cache. With few, all members work on each step of one chunk.
struct Chunks {
  // Chunks hold whole tiles of `main`, which is the largest step.
  Chunks(int64_t rows, int threads, const Projection& main)
      : rows(rows), unit(main.is_sparse() ? kSparseRows / 4 : kInt8TileRows), alone(rows >= kFewestAlone * threads) {
    const int64_t turns = alone ? threads : 1, most = (alone ? kMostAlone : kMaxRows) / unit * unit;
    count = ceil_div(rows, most * turns) * turns;
  }

  static constexpr int64_t kFewestAlone = 4 * kInt8TileRows, kMostAlone = 6 * kInt8TileRows;
  int64_t rows, unit;
  bool alone;
  int64_t count;

  // The most rows that room `index` of a team must hold, for this number of rows or any smaller one.
  static int64_t room(int64_t rows, int index) { return std::min(rows, index ? kMostAlone : kMaxRows); }

  // Calls body(worker, index of the room to use, first row, rows).
  template <class Body>
  void run(Member& member, const Body& body) const {
    const auto start = [&](int64_t chunk) { return std::min(rows, ceil_div(rows, unit) * chunk / count * unit); };
    if (!alone) {
      for (int64_t chunk = 0; chunk < count; ++chunk) body(member, 0, start(chunk), start(chunk + 1) - start(chunk));
      return;
    }
    Member worker = member.by_itself();
    member.share(count,
                 [&](int64_t chunk) { body(worker, member.index, start(chunk), start(chunk + 1) - start(chunk)); });
  }
};

// y [rows, outputs], from rows that `source` gives as it does to `stage`.
template <class Source>
void project_rows(const Projection& projection, int64_t rows, float* y, int threads, const Source& source) {
  const int64_t width = projection.linear.weight.padded_inputs(), outputs = projection.outputs();
  if (rows * width * outputs < kSmallestThreadedWork) threads = 1;
  const Kernels& kernels = active_kernels();
  thread_local std::vector<Room> own_rooms;
  thread_local Scratch<float> own_spares;
  if (own_rooms.size() < threads) own_rooms.resize(threads);
  for (int index = 0; index < threads; ++index)
    own_rooms[index].reserve(kernels, projection, Chunks::room(rows, index), threads);
  own_spares.reserve(threads * width);
  // Inside the team, those two names would mean each thread's own.
  const Room* rooms = own_rooms.data();
  float* spares = own_spares.data();
  run_team(threads, [&](Member& member) {
    Chunks(rows, member.count, projection).run(member, [&](Member& worker, int room, int64_t first, int64_t count) {
      const Staged x = stage(kernels, worker, projection, rooms[room], count, spares + member.index * width,
                             [&](int64_t row, float* spare) { return source(first + row, spare); });
      project(kernels, worker, projection, x, {y + first * outputs, outputs});
    });
  });
}

}  // namespace inc
