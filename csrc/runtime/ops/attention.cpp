// Attention to a store of keys and values, and among the tokens of a sequence that has none.
#include <numeric>

#include "sight.h"

namespace inc {
namespace {

// With more heads than this for each thread, dealing out whole heads is even enough.
constexpr int kEnoughItemsEach = 4;

// A few heads don't divide among the threads, so each one's tokens are cut into this many parts.
int64_t split_count(int64_t items, int threads) {
  return items >= kEnoughItemsEach * threads ? 1 : threads / std::gcd<int64_t>(items, threads);
}

int64_t result_index(const Pass& pass, int64_t heads, int64_t split, int64_t row, int64_t head) {
  return (split * pass.pass_rows + row) * heads + head;
}

class Attention {
 public:
  Attention(Pass& pass, const Phase& phase)
      : pass_(pass),
        phase_(phase),
        store_(pass.block->stores[phase.state]),
        attends_(phase.in[0].space != kNowhere),
        remembers_(phase.in[1].space != kNowhere),
        group_(attends_ ? phase.heads / phase.key_heads : 1) {}

  void run(const Selection& all, const Selection& wanted) {
    // With one token a sequence, each thread prepares the rows that it takes, which saves two meetings.
    const bool single = pass_.space.single && attends_ && !phase_.escapes && wanted.rows.count == all.rows.count;
    pass_.alone_near = single;
    if (!single) share_ops(pass_, phase_);
    if (!single && remembers_) {  // By pages, so that no two threads write to one.
      share_runs(all, kPage, 1, [&](const Stretch& run, int64_t key_head, int64_t) { remember(run, key_head); });
    }
    if (!attends_ || !wanted.rows.count) return;
    const int64_t splits = pass_.splits =
        single ? split_count(all.rows.count * phase_.key_heads, pass_.member->count) : 1;
    int64_t prepared = -1;
    share_runs(wanted, std::max<int64_t>(1, kMaxQueries / group_), splits,
               [&](const Stretch& run, int64_t key_head, int64_t split) {
                 if (single && std::exchange(prepared, run.first_row) != run.first_row) {
                   run_ops(pass_, phase_, run.first_row);
                 }
                 // The new token is seen by the last split alone.
                 if (single && remembers_ && split == splits - 1) remember(run, key_head);
                 for (int64_t head = 0; head < group_; head += kMaxQueries) {
                   attend(run, key_head, key_head * group_ + head, std::min<int64_t>(kMaxQueries, group_ - head),
                          split);
                 }
               });
  }

 private:
  HeadCache head_cache(const Stretch& run, int64_t key_head) const {
    const int64_t tokens = (run.sequence->slot * store_.heads + key_head) * store_.capacity;
    return {store_.keys + tokens * store_.key_size, store_.values + tokens * store_.value_size, store_.key_size,
            store_.value_size};
  }

  // One head of an input, with zeros up to `padded`.
  void copy_head(const Operand& operand, int64_t row, int64_t head, int64_t size, int64_t padded, float scale,
                 float* __restrict to) const {
    const float* __restrict from = pass_.at(operand, row) + head * operand.group_step;
    for (int64_t index = 0; index < size; ++index) to[index] = from[index] * scale;
    std::fill(to + size, to + padded, 0.f);
  }

  // Calls work(run, key head, split) for runs of up to `length` tokens, counted from the start of the store.
  template <class Work>
  void share_runs(const Selection& selection, int64_t length, int64_t splits, const Work& work) const {
    const auto lead = [&](const Stretch& piece) { return piece.position(piece.first_token) % length; };
    const auto runs_of = [&](const Stretch& piece) { return ceil_div(lead(piece) + piece.count, length); };
    int64_t runs = 0, before = 0;
    for (const Stretch& piece : selection.pieces) runs += runs_of(piece);
    const Stretch* piece = selection.pieces.begin();
    const int64_t items_each = phase_.key_heads * splits;
    pass_.member->share(runs * items_each, [&](int64_t item) {
      while (item < before * items_each) before -= runs_of(*--piece);
      while (item >= (before + runs_of(*piece)) * items_each) before += runs_of(*piece++);
      item -= before * items_each;
      const int64_t start = item / splits % runs_of(*piece) * length - lead(*piece),
                    first = std::max<int64_t>(start, 0);
      const Stretch run = {piece->sequence, piece->first_row + first, piece->first_token + first,
                           std::min(start + length, piece->count) - first};
      work(run, item / splits / runs_of(*piece), item % splits);
    });
  }

  void remember(const Stretch& run, int64_t key_head) const {
    float *const key = pass_.own.attention.data(), *const value = key + store_.key_size;
    for (int64_t index = 0; index < run.count; ++index) {
      copy_head(phase_.in[1], run.first_row + index, key_head, phase_.size, store_.key_size, 1, key);
      copy_head(phase_.in[2], run.first_row + index, key_head, phase_.value_size, store_.value_size, 1, value);
      pass_.ops().remember(head_cache(run, key_head), run.position(run.first_token + index) - store_.start, key, value);
    }
  }

  Sight sight_of(const Stretch& run, int64_t index, int64_t head, int64_t split) const {
    const Sequence& sequence = *run.sequence;
    const int64_t first = store_.window ? std::max(store_.start, sequence.past - store_.window + 1) : store_.start;
    const int64_t end = store_.length   ? store_.length
                        : phase_.causal ? run.position(run.first_token + index) + 1
                                        : sequence.past + sequence.count;
    Sight sight = find_sight(pass_, phase_, pass_.rows[run.first_row + index], head, first - store_.start,
                             end - store_.start, column_shift(pass_, phase_) + store_.start);
    const int64_t first_page = sight.first / kPage, pages = ceil_div(sight.end, kPage) - first_page;
    const auto border = [&](int64_t part) {
      return std::clamp((first_page + pages * part / pass_.splits) * kPage, sight.first, sight.end);
    };
    std::tie(sight.first, sight.end) = std::pair(border(split), border(split + 1));
    return sight;
  }

  void attend(const Stretch& run, int64_t key_head, int64_t first_head, int64_t heads, int64_t split) const {
    const int64_t size = store_.key_size, value_size = store_.value_size;
    float *const vectors = pass_.own.attention.data(), *const sums = vectors + kMaxQueries * size;
    const bool by_head = has_pairs(pass_, phase_, &Pair::head_step);
    Sight sights[kMaxQueries];
    int64_t count = 0;
    for (int64_t index = 0; index < run.count; ++index) {
      for (int64_t head = first_head; head < first_head + heads; ++head, ++count) {
        copy_head(phase_.in[0], run.first_row + index, head, phase_.size, size, phase_.scale, vectors + count * size);
        sights[count] = by_head || head == first_head ? sight_of(run, index, head, split) : sights[count - 1];
      }
    }
    Softmax softmaxes[kMaxQueries];
    pass_.ops().attend(head_cache(run, key_head), {count, vectors, sights, phase_.softcap}, sums, softmaxes);
    for (int64_t index = 0; index < run.count; ++index) {
      const int64_t to = result_index(pass_, phase_.heads, split, run.first_row + index, first_head);
      std::copy_n(sums + index * heads * value_size, heads * value_size, pass_.space.attended.data() + to * value_size);
      std::copy_n(softmaxes + index * heads, heads, pass_.space.softmaxes.data() + to);
    }
  }

  Pass& pass_;
  const Phase& phase_;
  const Store& store_;
  const bool attends_, remembers_;
  const int64_t group_;
};

}  // namespace

void reserve_attention(const Phase& phase, int threads, Workspace& space) {
  const int64_t value_size = whole_vectors(phase.value_size);
  for (int index = 0; index < threads; ++index) {
    OwnSpace& own = space.members[index];
    own.attention.reserve(phase.kind == kAttend ? kMaxQueries * (whole_vectors(phase.size) + value_size)
                                                : attention_room(space.longest, phase.size));
    if (phase.kind == kAttendAll) own.sights.reserve(space.longest);
  }
  if (phase.kind == kAttendAll) return;
  const int64_t split_rows = std::min(space.most_rows, ceil_div(kEnoughItemsEach * threads, phase.key_heads));
  const int64_t results = std::max(space.most_rows, split_rows * threads) * phase.heads;
  space.attended.reserve(results * value_size);
  space.softmaxes.reserve(results);
}

void run_attend(Pass& pass, const Phase& phase, const Selection& all, const Selection& wanted) {
  Attention(pass, phase).run(all, wanted);
}

// Finishes the softmax over all splits. A sink is a score that takes its share of the weight, and has no value.
void merge_attention(const Pass& pass, const Op& op, int64_t row, const Strided& sinks) {
  const int64_t index = pass.rows[row].index, padded = whole_vectors(op.size);
  float* __restrict out = pass.at(op.out, row);
  for (int64_t head = 0; head < op.groups; ++head, out += op.size) {
    const auto place = [&](int64_t split) { return result_index(pass, op.groups, split, index, head); };
    const auto part = [&](int64_t split) { return pass.space.softmaxes.data()[place(split)]; };
    float peak = sinks.data ? sinks.data[head * sinks.group_step] : part(0).peak;
    for (int64_t split = 0; split < pass.splits; ++split) peak = std::max(peak, part(split).peak);
    const auto factor = [&](float score) { return score == peak ? 1 : std::exp(score - peak); };
    float total = sinks.data ? factor(sinks.data[head * sinks.group_step]) : 0;
    for (int64_t split = 0; split < pass.splits; ++split) total += part(split).total * factor(part(split).peak);
    for (int64_t split = 0; split < pass.splits; ++split) {
      const float* __restrict sums = pass.space.attended.data() + place(split) * padded;
      const float weight = total == 0 ? 0 : factor(part(split).peak) / total;
      if (split) {
        for (int64_t at = 0; at < op.size; ++at) out[at] += weight * sums[at];
      } else {
        for (int64_t at = 0; at < op.size; ++at) out[at] = weight * sums[at];
      }
    }
  }
}

void run_attend_all(const Pass& pass, const Phase& phase, const Selection& all, const Selection& wanted) {
  const int64_t count = wanted.pieces.count, heads = phase.heads, stride = pass.space.strides[kPass];
  if (!count) return;
  // A long sequence with few heads is cut, so that every member has work.
  const int64_t parts = wanted.rows.count < 256 ? 1 : ceil_div(pass.member->count, count * heads);
  const bool masked = has_pairs(pass, phase), by_token = has_pairs(pass, phase, &Pair::token_step);
  pass.member->share(count * heads * parts, [&](int64_t item) {
    const Stretch& piece = wanted.pieces[item / parts / heads];
    const Sequence& sequence = *piece.sequence;
    const int64_t head = item / parts % heads, key_head = head / (heads / phase.key_heads), part = item % parts;
    const int64_t first = piece.first_row + piece.count * part / parts;
    const int64_t queries = piece.first_row + piece.count * (part + 1) / parts - first;
    const int64_t first_key = piece.first_row - (piece.first_token - sequence.first);
    if (!queries) return;
    Sight* const sights = pass.own.sights.data();
    bool sees_all = true;
    for (int64_t query = 0; masked && query < queries; ++query) {
      const Sight& sight = sights[query] = query && !by_token ? sights[0]
                                                              : find_sight(pass, phase, pass.rows[first + query], head,
                                                                           0, sequence.count, sequence.first);
      sees_all &= !sight.first && sight.end == sequence.count && !sight.mask && !sight.biases[0] && !sight.biases[1] &&
                  !sight.even;
    }
    const auto in = [&](int index, int64_t row, int64_t group) {
      return pass.at(phase.in[index], row) + group * phase.in[index].group_step;
    };
    const Head task = {in(0, first, head),
                       in(1, first_key, key_head),
                       in(2, first_key, key_head),
                       stride,
                       queries,
                       sequence.count,
                       phase.size,
                       phase.scale,
                       sees_all ? nullptr : sights};
    pass.ops().attend_all(task, pass.at(phase.out, first) + head * phase.size, stride, pass.own.attention.data());
  });
}

}  // namespace inc
