// A convolution as a projection, whose rows are the pixels under the window at each position.
#include "projection.h"

namespace inc {
namespace {

// Mirrored by kernels/library.py. Each pair is height, then width.
struct Geometry {
  int64_t batch, channels;
  int64_t input[2], output[2], window[2], stride[2], padding[2], dilation[2];
};

// Where they lie if they are side by side already, and else copied to `spare`.
const float* under_window(const Geometry& shape, const float* x, int64_t position, float* spare) {
  const int64_t channels = shape.channels, line = shape.input[1] * channels;
  const float* image = x + position / (shape.output[0] * shape.output[1]) * shape.input[0] * line;
  const int64_t top = position / shape.output[1] % shape.output[0] * shape.stride[0] - shape.padding[0];
  const int64_t left = position % shape.output[1] * shape.stride[1] - shape.padding[1];
  const bool whole_lines = shape.dilation[1] == 1 && left >= 0 && left + shape.window[1] <= shape.input[1];
  const int64_t taps_at_once = whole_lines ? shape.window[1] : 1, count = taps_at_once * channels;
  float* to = spare;
  for (int64_t down = 0; down < shape.window[0]; ++down) {
    for (int64_t across = 0; across < shape.window[1]; across += taps_at_once, to += count) {
      const int64_t i = top + down * shape.dilation[0], j = left + across * shape.dilation[1];
      if (i < 0 || i >= shape.input[0] || j < 0 || j >= shape.input[1]) {
        std::fill_n(to, count, 0.f);
      } else if (whole_lines && shape.window[0] == 1) {
        return image + i * line + j * channels;
      } else {
        std::copy_n(image + i * line + j * channels, count, to);
      }
    }
  }
  return spare;
}

}  // namespace

// x [batch, *input, channels] to y [batch, *output, outputs].
INC_EXPORT int inc_convolve(const Projection* projection, const Geometry* shape, const float* x, float* y,
                            int threads) {
  return guarded([&] {
    project_rows(*projection, shape->batch * shape->output[0] * shape->output[1], y, threads,
                 [&](int64_t position, float* spare) { return under_window(*shape, x, position, spare); });
  });
}

}  // namespace inc
