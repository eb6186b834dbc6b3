// The attention half of a layer.
#include <numeric>

#include "pass.h"

namespace inc {
namespace {

// With more heads than this for each thread, dealing out whole heads is even enough.
constexpr int kEnoughItemsEach = 4;

int64_t projected_width(const Layer& layer) { return (layer.heads + 2 * layer.key_heads) * layer.head_size; }

// A few heads don't divide among the threads, so each one's tokens are cut into this many parts.
int64_t split_count(int64_t items, int threads) {
  return items >= kEnoughItemsEach * threads ? 1 : threads / std::gcd<int64_t>(items, threads);
}

class Attention {
 public:
  Attention(const Pass& pass, int64_t layer_index)
      : pass_(pass),
        step_(pass.step),
        layer_(pass.decoder.layers[layer_index]),
        cache_(step_.caches[layer_index]),
        size_(layer_.head_size),
        group_(layer_.heads / layer_.key_heads) {}

  void run(const Pass& wanted) {
    project();
    if (step_.tokens > 1) remember_all();
    if (!wanted.rows) return;
    attend_all(wanted);
    const Activations x =
        wanted.stage_for(layer_.out, [&](int64_t row, float* values) { merge(wanted.first + row, values); });
    wanted.add_branch(layer_.attention_out_norm, layer_.residual_scale, [&](int64_t panel, const auto& add) {
      alignas(64) float sums[kMaxRows * kPanel];
      multiply(pass_.kernels, layer_.out, panel, x, sums);
      for (int64_t row = 0; row < x.rows; ++row) add(row, sums + row * kPanel, 1);
    });
  }

 private:
  // From here on, `row` counts through the whole step.
  float* projected(int64_t row) const {
    return pass_.space.projected.data() + (row - pass_.first) * projected_width(layer_);
  }
  int64_t token(int64_t row) const { return step_.past + row % step_.tokens; }
  int64_t result_index(int64_t split, int64_t row, int64_t head) const {
    return (split * pass_.rows + row - pass_.first) * layer_.heads + head;
  }

  HeadCache head_cache(int64_t row, int64_t key_head) const {
    const int64_t offset = (row / step_.tokens * layer_.key_heads + key_head) * cache_.capacity * size_;
    return {cache_.keys + offset, cache_.values + offset, size_};
  }

  void project() const {
    const Linear* const parts = layer_.projections;
    const Activations x = pass_.stage_normed(layer_.attention_norm, parts[0]);
    const int64_t panels = parts[0].weight.panels() + parts[1].weight.panels() + parts[2].weight.panels();
    pass_.member.share(panels, [&](int64_t panel) {
      alignas(64) float sums[kMaxRows * kPanel];
      const Linear* part = parts;
      int64_t column = 0;
      for (; panel >= part->weight.panels(); ++part) panel -= part->weight.panels(), column += part->weight.outputs;
      const int64_t lanes = multiply(pass_.kernels, *part, panel, x, sums);
      for (int64_t row = 0; row < x.rows; ++row) {
        pass_.kernels.narrow(sums + row * kPanel, lanes, kFloat32,
                             projected(pass_.first + row) + column + panel * kPanel);
      }
    });
  }

  // A query or key, normalized and turned to its position.
  void place(const Norm& norm, int64_t row, int64_t head, float* to) const {
    const float* from = projected(row) + head * size_;
    if (norm.weight.data) {
      pass_.ops().normalize(norm, from, size_, to);
    } else {
      std::copy_n(from, size_, to);
    }
    if (layer_.rotary < 0) return;
    const Rotary& rotary = step_.rotaries[layer_.rotary];
    pass_.ops().rotate(to, rotary.table + row * 2 * rotary.size, rotary.size);
  }

  void remember(int64_t row, int64_t key_head) const {
    alignas(64) float key[kMaxHeadSize];
    place(layer_.key_norm, row, layer_.heads + key_head, key);
    const float* value = projected(row) + (layer_.heads + layer_.key_heads + key_head) * size_;
    pass_.ops().remember(head_cache(row, key_head), token(row), key, value);
  }

  // Calls work(first row, end row, key head, split) for runs of `run` tokens, counted from the start of the cache.
  template <class Work>
  void share_runs(const Pass& rows, int64_t run, int64_t splits, const Work& work) const {
    const int64_t lead = step_.past % run, runs_each = ceil_div(lead + step_.tokens, run);
    const auto run_of = [&](int64_t row) { return row / step_.tokens * runs_each + (lead + row % step_.tokens) / run; };
    const int64_t first_run = run_of(rows.first), runs = run_of(rows.first + rows.rows - 1) + 1 - first_run;
    pass_.member.share(layer_.key_heads * runs * splits, [&](int64_t item) {
      const int64_t index = first_run + item / splits % runs, sequence_start = index / runs_each * step_.tokens;
      const int64_t start = sequence_start + index % runs_each * run - lead;
      work(std::max({start, sequence_start, rows.first}),
           std::min({start + run, sequence_start + step_.tokens, rows.first + rows.rows}), item / splits / runs,
           item % splits);
    });
  }

  // By pages, so that no two threads write to one.
  void remember_all() const {
    share_runs(pass_, kPage, 1, [&](int64_t first, int64_t end, int64_t key_head, int64_t) {
      for (int64_t row = first; row < end; ++row) remember(row, key_head);
    });
  }

  void attend_all(const Pass& wanted) {
    if (step_.tokens == 1) splits_ = split_count(pass_.rows * layer_.key_heads, pass_.member.count);
    share_runs(wanted, kMaxQueries / group_, splits_, [&](int64_t first, int64_t end, int64_t key_head, int64_t split) {
      // A single new token is seen by the last split alone, which saves the threads a meeting.
      if (step_.tokens == 1 && split == splits_ - 1) remember(first, key_head);
      attend(first, end, key_head, split);
    });
  }

  void attend(int64_t first_row, int64_t end_row, int64_t key_head, int64_t split) const {
    alignas(64) float vectors[kMaxQueries * kMaxHeadSize], sums[kMaxQueries * kMaxHeadSize];
    int64_t firsts[kMaxQueries], ends[kMaxQueries], count = 0;
    for (int64_t row = first_row; row < end_row; ++row) {
      const int64_t end = token(row) + 1, first = layer_.window ? std::max<int64_t>(0, end - layer_.window) : 0;
      const int64_t first_page = first / kPage, pages = ceil_div(end, kPage) - first_page;
      const auto border = [&](int64_t part) {
        return std::clamp((first_page + pages * part / splits_) * kPage, first, end);
      };
      for (int64_t head = 0; head < group_; ++head, ++count) {
        place(layer_.query_norm, row, key_head * group_ + head, vectors + count * size_);
        firsts[count] = border(split), ends[count] = border(split + 1);
      }
    }
    const float scale = layer_.attention_scale;
    std::transform(vectors, vectors + count * size_, vectors, [=](float value) { return value * scale; });
    const uint8_t* mask = step_.mask ? step_.mask + first_row / step_.tokens * step_.mask_width : nullptr;
    // An empty split must not so much as look at the page that another is writing.
    if (firsts[0] == ends[0]) std::fill_n(firsts, count, 0), std::fill_n(ends, count, 0);
    Softmax softmaxes[kMaxQueries];
    pass_.ops().attend(head_cache(first_row, key_head), {count, vectors, firsts, ends, mask, layer_.softcap}, sums,
                       softmaxes);
    for (int64_t row = first_row; row < end_row; ++row) {
      const int64_t from = (row - first_row) * group_, to = result_index(split, row, key_head * group_);
      std::copy_n(sums + from * size_, group_ * size_, pass_.space.attended.data() + to * size_);
      std::copy_n(softmaxes + from, group_, pass_.space.softmaxes.data() + to);
    }
  }

  // Finishes the softmax over all splits. A row that sees only padding gives zeros.
  void merge(int64_t row, float* values) const {
    std::fill_n(values, layer_.heads * size_, 0.f);
    for (int64_t head = 0; head < layer_.heads; ++head) {
      const auto part = [&](int64_t split) { return pass_.space.softmaxes.data()[result_index(split, row, head)]; };
      float peak = part(0).peak, total = 0;
      for (int64_t split = 1; split < splits_; ++split) peak = std::max(peak, part(split).peak);
      const auto factor = [&](int64_t split) {
        return part(split).peak == peak ? 1 : std::exp(part(split).peak - peak);
      };
      for (int64_t split = 0; split < splits_; ++split) total += part(split).total * factor(split);
      for (int64_t split = 0; total != 0 && split < splits_; ++split) {
        const float* sums = pass_.space.attended.data() + result_index(split, row, head) * size_;
        Pass::add_scaled(values + head * size_, sums, factor(split) / total, size_);
      }
    }
  }

  const Pass& pass_;
  const Step& step_;
  const Layer& layer_;
  const LayerCache& cache_;
  const int64_t size_, group_;
  int64_t splits_ = 1;
};

}  // namespace

void reserve_attention(const Decoder& decoder, const Layer& layer, int64_t rows, int threads, Workspace& space) {
  space.outer.reserve(layer.projections[0].weight, decoder.rounded, stage_room(rows, threads));
  space.outer.reserve(layer.out.weight, decoder.rounded, stage_room(rows, threads));
  space.projected.reserve(rows * projected_width(layer));
  const int64_t split_rows = std::min(rows, ceil_div(kEnoughItemsEach * threads, layer.key_heads));
  const int64_t results = std::max(rows, split_rows * threads) * layer.heads;
  space.attended.reserve(results * layer.head_size);
  space.softmaxes.reserve(results);
  space.row_room = std::max(space.row_room, layer.out.weight.padded_inputs());
}

void run_attention(const Pass& pass, const Pass& wanted, int64_t layer_index) {
  Attention(pass, layer_index).run(wanted);
}

}  // namespace inc
