// The ops that one thread does for a whole row.
#include "../pass.h"

namespace inc {
namespace {

Strided read_input(const Pass& pass, const Op& op, int index, int64_t row) {
  const Operand& operand = op.in[index];
  if (operand.space == kNumber || operand.space == kNowhere) return {const_cast<float*>(&operand.number), 0, 0};
  if (operand.space != kParameter) return {pass.at(operand, row), operand.group_step, operand.step};
  const Vector values = pass.parameter(operand);
  float* floats = const_cast<float*>(reinterpret_cast<const float*>(values.data));
  if (values.type != kFloat32) {
    const auto [groups, size] = shape_of(op, index);
    floats = pass.own.widened.data() + index * pass.space.widened_width;
    pass.kernels.widen(values.data, values.type, extent(operand, groups, size), floats);
  }
  return {floats, operand.group_step, operand.step};
}

float& value(const Strided& values, int64_t group, int64_t index) {
  return values.data[group * values.group_step + index * values.step];
}

// A place that is NaN or outside must not lead out of the row.
int64_t place_in(float place, int64_t count) { return place >= 0 && place < count ? static_cast<int64_t>(place) : 0; }

void softmax(const OpKernels& ops, const float* from, int64_t size, float* to) {
  float peak = ops.reduce(true, from, size), total = 0;
  const Strided out = {to, 0, 1}, shifted[3] = {{const_cast<float*>(from), 0, 1}, {&peak}}, own[3] = {out, {&total}};
  ops.map(kSubtract, out, shifted, 1, size);
  ops.map(kExp, out, own, 1, size);
  total = ops.reduce(false, to, size);
  ops.map(kDivide, out, own, 1, size);
}

// In falling order, and the earlier of two equals first.
void top_k(const float* from, int64_t size, int64_t count, float* best, float* places) {
  for (int64_t index = 0; index < size; ++index) {
    int64_t rank = std::min(index, count);
    for (; rank && from[index] > best[rank - 1]; --rank) {
      if (rank < count) best[rank] = best[rank - 1], places[rank] = places[rank - 1];
    }
    if (rank < count) best[rank] = from[index], places[rank] = index;
  }
}

void embed(const Pass& pass, const Op& op, float id, float* to) {
  if (op.in[1].space == kParameter) {
    const Vector row = pass.parameter(op.in[1], place_in(id, op.count) * op.size);
    return pass.kernels.widen(row.data, row.type, op.size, to);
  }
  const Weight& table = pass.block->projections[op.count].linear.weight;
  dequantize_row(table, place_in(id, table.outputs), to);
}

void run_op(const Pass& pass, const Op& op, int64_t row) {
  const OpKernels& ops = pass.ops();
  const Strided out = {pass.at(op.out, row), op.out.group_step, op.out.step}, a = read_input(pass, op, 0, row);
  const auto each_group = [&](const auto& body) {
    for (int64_t group = 0; group < op.groups; ++group) body(group, &value(a, group, 0), &value(out, group, 0));
  };
  switch (op.kind) {
    case kMap: {
      const Strided inputs[3] = {a, read_input(pass, op, 1, row), read_input(pass, op, 2, row)};
      return ops.map(static_cast<Function>(op.function), out, inputs, op.groups, op.size);
    }
    case kGather:
      for (int64_t index = 0; index < op.size; ++index) out.data[op.table[2 * index]] = a.data[op.table[2 * index + 1]];
      return;
    case kNorm:
      return each_group([&](int64_t group, const float* from, float* to) {
        const auto part = [&](const Operand& operand) { return pass.parameter(operand, group * operand.group_step); };
        ops.normalize({part(op.in[1]), part(op.in[2]), op.function, op.epsilon, op.offset}, from, op.size, to);
      });
    case kReduce:
      return each_group([&](int64_t, const float* from, float* to) { *to = ops.reduce(op.function, from, op.size); });
    case kSoftmax:
      return each_group([&](int64_t, const float* from, float* to) { softmax(ops, from, op.size, to); });
    case kRope:
      return ops.rotate(out, a, read_input(pass, op, 1, row).data, read_input(pass, op, 2, row).data, op.groups,
                        op.size);
    case kTopK:
      return each_group([&](int64_t group, const float* from, float*) {
        top_k(from, op.size, op.count, out.data + group * op.count, out.data + (op.groups + group) * op.count);
      });
    case kTake:
    case kPut: {
      const Strided places = read_input(pass, op, 1, row), given = read_input(pass, op, 2, row);
      return each_group([&](int64_t group, const float*, float* to) {
        for (int64_t index = 0; op.kind == kPut && index < op.size; ++index) to[index] = value(a, group, index);
        for (int64_t index = 0; index < op.count; ++index) {
          const int64_t place = place_in(value(places, group, index), op.size);
          op.kind == kPut ? to[place] = value(given, group, index) : to[index] = value(a, group, place);
        }
      });
    }
    case kEmbed:
      return embed(pass, op, *a.data, out.data);
    default:
      return merge_attention(pass, op, row, op.in[0].space == kNowhere ? Strided{} : a);
  }
}

}  // namespace

std::pair<int64_t, int64_t> shape_of(const Op& op, int index) {
  const bool out = index < 0;
  if (op.kind == kGather) return {1, out ? op.groups : op.count};
  if (op.kind == kReduce && out) return {op.groups, 1};
  if (op.kind == kRope && index > 0) return {1, op.size};
  if (op.kind == kTopK && out) return {1, 2 * op.groups * op.count};
  if ((op.kind == kTake && index != 0) || (op.kind == kPut && index > 0)) return {op.groups, op.count};
  if (op.kind == kEmbed) return {1, out ? op.size : index ? op.count * op.size : 1};
  if (op.kind == kMerge && !out) return {op.groups, 1};
  return {op.groups, op.size};
}

void run_ops(const Pass& pass, const Phase& phase, int64_t row) {
  for (const Op& op : phase.ops) run_op(pass, op, row);
}

void share_ops(const Pass& pass, const Phase& phase) {
  if (phase.ops.count) pass.member->share_rows(pass.rows.count, [&](int64_t row) { run_ops(pass, phase, row); });
}

}  // namespace inc
