// One forward pass of a whole decoder, inside one parallel region.
#include "pass.h"

namespace inc {
namespace {

void reserve(const Decoder& decoder, const Step& step, int threads, Workspace& space) {
  const int64_t rows = std::min<int64_t>(step.batch * step.tokens, kMaxRows);
  space.row_room = ceil_div(decoder.width, kPanel) * kPanel;
  for (int64_t index = step.first_layer; index < step.end_layer; ++index) {
    reserve_attention(decoder, decoder.layers[index], rows, threads, space);
    reserve_mlp(decoder, decoder.layers[index], rows, threads, space);
  }
  if (step.logits) space.outer.reserve(decoder.head.weight, decoder.head_rounding, stage_room(2 * rows, threads));
  space.branch.reserve(rows * decoder.width);
  space.own_rows.reserve(2 * threads * space.row_room);
}

bool is_kept(const Step& step, int64_t row) { return row % step.tokens >= step.tokens - step.kept; }

void run_pass(const Pass& pass) {
  const Step& step = pass.step;
  // In the last layer, a row whose result nobody wants only needs to reach the cache.
  Pass wanted = pass;
  while (wanted.rows && !is_kept(step, wanted.first)) ++wanted.first, --wanted.rows;
  while (wanted.rows && !is_kept(step, wanted.first + wanted.rows - 1)) --wanted.rows;

  for (int64_t index = step.first_layer; index < step.end_layer; ++index) {
    const Pass& going_on = index + 1 == step.end_layer ? wanted : pass;
    run_attention(pass, going_on, index);
    if (going_on.rows) run_mlp(going_on, pass.decoder.layers[index]);
  }
  pass.member.share(wanted.rows, [&](int64_t index) {
    const int64_t row = wanted.first + index, width = pass.decoder.width;
    if (!is_kept(step, row)) return;
    const int64_t place = row / step.tokens * step.kept + row % step.tokens - (step.tokens - step.kept);
    pass.ops().normalize(pass.decoder.final_norm, wanted.hidden(index), width, step.normed + place * width);
  });
}

}  // namespace

INC_EXPORT int inc_step(const Decoder* decoder, const Step* step, int threads) {
  return guarded([&] {
    Workspace& space = kept_by_caller<Workspace>();
    reserve(*decoder, *step, threads, space);
    const Kernels& kernels = active_kernels();
    run_team(threads, [&](Member& member) {
      Pass pass = {kernels, *decoder, *step, space, member, 0, 0};
      for (const int64_t rows = step->batch * step->tokens; pass.first < rows; pass.first += pass.rows) {
        pass.rows = rows_in_pass(rows - pass.first);
        run_pass(pass);
      }
      if (!step->logits) return;
      apply_linear(kernels, member, decoder->head, decoder->head_rounding, space.outer, pass.own_row(), step->normed,
                   step->logits, step->batch * step->kept, kFloat32);
    });
  });
}

}  // namespace inc
