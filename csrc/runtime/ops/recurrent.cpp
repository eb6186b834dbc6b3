// Ops that carry a state from token to token. Threads share sequences, heads and channels, and tokens go in order.
#include "../pass.h"

namespace inc {

// Channels for one thread at a time. A head's state of this many stays in the first-level cache.
constexpr int64_t kChannels = 64;

void run_recurrent(const Pass& pass, const Phase& phase, const Selection& all) {
  const bool convolves = phase.kind == kConvolve;
  const int64_t heads = convolves ? 1 : phase.heads, width = convolves ? phase.heads : phase.value_size;
  const int64_t parts = ceil_div(width, kChannels), size = phase.size;
  const External& states = pass.block->externals[phase.state];
  pass.member->share(all.pieces.count * heads * parts, [&](int64_t item) {
    const Stretch& piece = all.pieces[item / parts / heads];
    const int64_t head = item / parts % heads, first = item % parts * kChannels;
    const int64_t count = std::min(kChannels, width - first);
    const auto in = [&](int index, int64_t group) {
      return pass.at(phase.in[index], piece.first_row) + group * phase.in[index].group_step;
    };
    const Tokens tokens = {piece.count, pass.space.strides[kPass],
                           pass.at(phase.out, piece.first_row) + head * width + first};
    float* const state = states.data + piece.sequence->slot * states.batch_step + head * width * size;
    if (convolves) {
      return pass.ops().convolve(tokens, in(0, 0) + first, pass.parameter(phase.in[1], first * size),
                                 pass.parameter(phase.in[2], first), state + first * size, count, size);
    }
    const int64_t key_head = head / (heads / phase.key_heads);
    const float *query = in(0, key_head), *key = in(1, key_head), *value = in(2, head) + first, *decay = in(3, head);
    if (phase.kind == kScan)
      return pass.ops().scan(tokens, query, key, value, decay, state + first * size, size, count);
    pass.ops().delta_rule(tokens, query, key, value, decay, in(4, head), state + first, size, width, count);
  });
}

}  // namespace inc
