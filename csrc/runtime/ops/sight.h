// Which tokens a query sees, from the masks and biases that the model's own code made.
#pragma once

#include "../pass.h"

namespace inc {

// An added mask hides a token with a number that absorbs any score.
constexpr float kHiding = -1e30f;

// The column of position 0, were there one. All pairs of a phase agree on it.
inline int64_t column_shift(const Pass& pass, const Phase& phase) {
  for (const int64_t index : phase.pairs) {
    if (index >= 0 && pass.block->pairs[index].data) return -pass.block->pairs[index].first_key;
  }
  return 0;
}

inline bool has_pairs(const Pass& pass, const Phase& phase, int64_t Pair::* step = nullptr) {
  return std::any_of(phase.pairs, phase.pairs + 2, [&](int64_t index) {
    return index >= 0 && pass.block->pairs[index].data && (!step || pass.block->pairs[index].*step);
  });
}

// Narrows the tokens from `first` to `end`. Token t is in column t + shift.
inline Sight find_sight(const Pass& pass, const Phase& phase, const Row& row, int64_t head, int64_t first, int64_t end,
                        int64_t shift) {
  Sight sight = {first, end, nullptr, {}, shift, false};
  for (int number = 0; number < 2; ++number) {
    if (phase.pairs[number] < 0 || !pass.block->pairs[phase.pairs[number]].data) continue;
    const Pair& pair = pass.block->pairs[phase.pairs[number]];
    const int64_t start = row.batch * pair.batch_step + head * pair.head_step + row.token * pair.token_step;
    first = std::max(first, -shift), end = std::max(first, std::min(end, pair.keys - shift));
    int64_t low = std::max(sight.first, first) + shift, high = std::max(low, std::min(sight.end, end) + shift);
    if (pair.is_float) {
      const float* biases = reinterpret_cast<const float*>(pair.data) + start;
      while (low < high && biases[low] <= kHiding) ++low;
      while (low < high && biases[high - 1] <= kHiding) --high;
      uint32_t bits = 0;
      for (int64_t column = low; column < high && !pair.head_step; ++column) bits |= read<uint32_t>(biases + column);
      if (bits || pair.head_step) sight.biases[number] = biases;
    } else {
      const uint8_t* mask = pair.data + start;
      while (low + 8 <= high && !read<uint64_t>(mask + low)) low += 8;
      while (low + 8 <= high && !read<uint64_t>(mask + high - 8)) high -= 8;
      while (low < high && !mask[low]) ++low;
      while (low < high && !mask[high - 1]) --high;
      if (low < high && std::memchr(mask + low, 0, high - low)) sight.mask = mask;
    }
    sight.first = low - shift, sight.end = high - shift;
  }
  if (sight.first < sight.end) return sight;
  return phase.averages && first < end ? Sight{first, end, nullptr, {}, 0, true} : Sight{};
}

}  // namespace inc
