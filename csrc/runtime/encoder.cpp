// All blocks of an encoder inside one parallel region, on the real tokens alone.
#include "encoder.h"

#include <utility>

namespace inc {
namespace {

// Whole sequences go through all layers in passes of about this many rows for each thread.
constexpr int64_t kPassRows = 512;

// Its rows are its real tokens, and then its first token of padding, which stands for all the others.
struct Sequence {
  int64_t first_row, keys, rows;
  int64_t leader;  // Which of them is at position 0.
};

// Rows a power of two apart would share a few sets of the cache.
int64_t stride_of(int64_t width) { return ceil_div(width, kPanel) * kPanel + kPanel / 2; }

struct OwnSpace {
  Room room;
  Scratch<float> spare, inner, attention;
};

struct Workspace {
  std::vector<Sequence> sequences;
  std::vector<int64_t> pass_starts;
  Scratch<float> hidden, projected, attended, leaders;
  std::vector<OwnSpace> members;
};

struct EncoderPass {
  const Kernels& kernels;
  const Encoding& call;
  const Workspace& space;
  Member& member;
  int64_t first, count;  // Sequences.
  const Sequence* sequences = space.sequences.data() + first;
  int64_t rows = sequences[count - 1].first_row + sequences[count - 1].rows;
  int64_t stride = stride_of(call.width);

  // Calls body(position, its row) for each token of a sequence.
  template <class Body>
  void for_tokens(int64_t index, const Body& body) const {
    const Sequence& sequence = sequences[index];
    const uint8_t* mask = call.mask ? call.mask + (first + index) * call.tokens : nullptr;
    for (int64_t position = 0, real = 0; position < call.tokens; ++position) {
      body(position, sequence.first_row + (!mask || mask[position] ? real++ : sequence.keys));
    }
  }

  void gather() const {
    member.share(count, [&](int64_t index) {
      const int64_t padding = sequences[index].first_row + sequences[index].keys;
      bool wants_padding = sequences[index].rows > sequences[index].keys;
      for_tokens(index, [&](int64_t position, int64_t row) {
        if (row == padding && !std::exchange(wants_padding, false)) return;
        const float* from = call.input + ((first + index) * call.tokens + position) * call.width;
        std::copy_n(from, call.width, space.hidden.data() + row * stride);
      });
    });
  }

  void scatter() const {
    member.share(count, [&](int64_t index) {
      if (call.first_only) {
        std::copy_n(space.leaders.data() + index * stride, call.width, call.output + (first + index) * call.width);
        return;
      }
      for_tokens(index, [&](int64_t position, int64_t row) {
        float* to = call.output + ((first + index) * call.tokens + position) * call.width;
        std::copy_n(space.hidden.data() + row * stride, call.width, to);
      });
    });
  }

  // Stages rows that lie `step` apart, through `norm` if given. With `in_place`, they keep the normalized values.
  Staged stage_from(Member& worker, int room, const Projection& projection, float* from, int64_t step, int64_t rows,
                    const Norm* norm = nullptr, bool in_place = false) const {
    if (!projection.is_sparse()) prefetch_start(projection.linear.weight, worker);
    float* const spare = space.members[member.index].spare.data();
    if (norm && in_place && !projection.is_int8()) {  // There, several members may stage the same row.
      normalize(worker, *std::exchange(norm, nullptr), from, rows);
    }
    return stage(kernels, worker, projection, space.members[room].room, rows, spare, [&](int64_t row, float* own) {
      float* const values = from + row * step;
      if (!norm) return values;
      kernels.decoder->normalize(*norm, values, call.width, in_place ? values : own);
      return in_place ? values : own;
    });
  }

  void normalize(Member& worker, const Norm& norm, float* hidden, int64_t rows) const {
    worker.share(rows, [&](int64_t row) {
      kernels.decoder->normalize(norm, hidden + row * stride, call.width, hidden + row * stride);
    });
  }

  void project_heads(const EncoderLayer& layer) const {
    const int64_t step = stride_of(3 * layer.out.inputs());
    Chunks(rows, member.count, layer.projections[0])
        .run(member, [&](Member& worker, int room, int64_t start, int64_t rows) {
          Output output = {space.projected.data() + start * step, step};
          Staged x;
          for (const Projection& projection : layer.projections) {
            if (!projection.outputs()) break;
            if (!layer.rounds_alike || &projection == layer.projections) {
              x = stage_from(worker, room, projection, space.hidden.data() + start * stride, stride, rows,
                             layer.norms_first ? &layer.attention_norm : nullptr);
            }
            project(kernels, worker, projection, x, output);
            output = output.at(0, projection.outputs());
          }
        });
  }

  // With `leaders_only`, row i of the result belongs to sequence i.
  void attend(const EncoderLayer& layer, bool leaders_only) const {
    const int64_t inner = layer.out.inputs(), step = stride_of(3 * inner), size = layer.head_size;
    // A long sequence with few heads is cut, so that every member has work.
    const int64_t parts = leaders_only || rows < 256 ? 1 : ceil_div(member.count, count * layer.heads);
    member.share(count * layer.heads * parts, [&](int64_t item) {
      const int64_t index = item / parts / layer.heads, head = item / parts % layer.heads, part = item % parts;
      const Sequence& sequence = sequences[index];
      const int64_t start = leaders_only ? sequence.leader : sequence.rows * part / parts;
      const int64_t end = leaders_only ? start + 1 : sequence.rows * (part + 1) / parts;
      const float* values = space.projected.data() + sequence.first_row * step + head * size;
      const Head task = {values + start * step, values + inner, values + 2 * inner,   step, end - start,
                         sequence.keys,         size,           layer.attention_scale};
      float* to =
          space.attended.data() + (leaders_only ? index : sequence.first_row + start) * stride_of(inner) + head * size;
      kernels.decoder->attend_all(task, to, stride_of(inner), space.members[member.index].attention.data());
      if (leaders_only && head == 0) {
        std::copy_n(space.hidden.data() + (sequence.first_row + start) * stride, call.width,
                    space.leaders.data() + index * stride);
      }
    });
  }

  // All that follows the attention works on each row alone.
  void finish(const EncoderLayer& layer, float* all_hidden, int64_t all_rows) const {
    const int64_t attended_step = stride_of(layer.out.inputs()), inner_step = stride_of(layer.up.outputs());
    Chunks(all_rows, member.count, layer.up).run(member, [&](Member& worker, int room, int64_t start, int64_t rows) {
      float *const hidden = all_hidden + start * stride, *const inner = space.members[room].inner.data();
      const Output residual = {hidden, stride, kIdentity, true};
      Staged x =
          stage_from(worker, room, layer.out, space.attended.data() + start * attended_step, attended_step, rows);
      project(kernels, worker, layer.out, x, residual);
      x = stage_from(worker, room, layer.up, hidden, stride, rows,
                     layer.norms_first ? &layer.mlp_norm : &layer.attention_norm, !layer.norms_first);
      project(kernels, worker, layer.up, x, {inner, inner_step, layer.activation});
      project(kernels, worker, layer.down, stage_from(worker, room, layer.down, inner, inner_step, rows), residual);
      if (!layer.norms_first) normalize(worker, layer.mlp_norm, hidden, rows);
    });
  }

  void run() const {
    gather();
    for (int64_t index = 0; index < call.layer_count; ++index) {
      const EncoderLayer& layer = call.layers[index];
      const bool leaders_only = call.first_only && index + 1 == call.layer_count;
      project_heads(layer);
      attend(layer, leaders_only);
      leaders_only ? finish(layer, space.leaders.data(), count) : finish(layer, space.hidden.data(), rows);
    }
    scatter();
  }
};

// Lists the sequences and passes. Returns the most rows of a pass.
int64_t plan_passes(const Encoding& call, int threads, Workspace& space) {
  space.sequences.clear();
  space.pass_starts.clear();
  int64_t total = 0, most = 0;
  for (int64_t index = 0; index < call.batch; ++index) {
    const uint8_t* mask = call.mask ? call.mask + index * call.tokens : nullptr;
    const int64_t keys = call.tokens - (mask ? std::count(mask, mask + call.tokens, 0) : 0);
    const bool padding_leads = mask && !mask[0], has_padding = call.first_only ? padding_leads : keys < call.tokens;
    space.sequences.push_back({0, keys, keys + has_padding, padding_leads ? keys : 0});
    total += keys + has_padding;
  }
  const int64_t even_share = ceil_div(total, ceil_div(total, kPassRows * threads));
  for (int64_t index = 0, rows = even_share; index < call.batch; ++index) {
    if (rows >= even_share) space.pass_starts.push_back(index), rows = 0;
    space.sequences[index].first_row = rows;
    most = std::max(most, rows += space.sequences[index].rows);
  }
  space.pass_starts.push_back(call.batch);
  return most;
}

void reserve(const Kernels& kernels, const Encoding& call, int64_t rows, int threads, Workspace& space) {
  if (space.members.size() < threads) space.members.resize(threads);
  space.hidden.reserve(rows * stride_of(call.width));
  if (call.first_only) space.leaders.reserve(std::min(rows, call.batch) * stride_of(call.width));
  for (const EncoderLayer* layer = call.layers; layer < call.layers + call.layer_count; ++layer) {
    space.projected.reserve(rows * stride_of(3 * layer->out.inputs()));
    space.attended.reserve(rows * stride_of(layer->out.inputs()));
    for (int index = 0; index < threads; ++index) {
      OwnSpace& own = space.members[index];
      own.inner.reserve(Chunks::room(rows, index) * stride_of(layer->up.outputs()));
      own.attention.reserve(attention_room(call.tokens, layer->head_size));
      const Projection* heads = layer->projections;
      for (const Projection* projection : {heads, heads + 1, heads + 2, &layer->out, &layer->up, &layer->down}) {
        if (!projection->outputs()) continue;
        own.room.reserve(kernels, *projection, Chunks::room(rows, index), threads);
        own.spare.reserve(projection->linear.weight.padded_inputs());
      }
    }
  }
}

}  // namespace

INC_EXPORT int inc_encode(const Encoding* call, int threads) {
  return guarded([&] {
    Workspace& space = kept_by_caller<Workspace>();
    const Kernels& kernels = active_kernels();
    reserve(kernels, *call, plan_passes(*call, threads, space), threads, space);
    run_team(threads, [&](Member& member) {
      for (auto start = space.pass_starts.begin(); start + 1 < space.pass_starts.end(); ++start) {
        EncoderPass{kernels, *call, space, member, start[0], start[1] - start[0]}.run();
      }
    });
  });
}

}  // namespace inc
