// A convolution as a projection. Each image is rounded once, and a row is gathered from the pixels under the window.
#include "projection.h"

namespace inc {
namespace {

// Mirrored by kernels/library.py. Each pair is height, then width.
struct Geometry {
  int64_t batch, channels;  // The channels fill whole spans.
  int64_t input[2], output[2], window[2], stride[2], padding[2], dilation[2];
};

constexpr int64_t kPixelsAtOnce = 32;

// After each image's last pixel comes one of zeros, for the padding.
struct RoundedImages {
  Scratch<uint8_t> codes;
  Scratch<RowFacts> facts;
  Scratch<Range> ranges;
  Scratch<Grid> grids;
  Scratch<float> zeros;
};

struct Convolution {
  const Kernels& kernels;
  const Projection& projection;
  const Geometry& shape;
  RoundedImages& images;
  const int64_t pixels = shape.input[0] * shape.input[1], pieces = ceil_div(pixels, kPixelsAtOnce);
  const int64_t span_bytes = kSpan * kernels.int8.code_bytes, pixel_bytes = shape.channels / kSpan * span_bytes;

  void reserve() const {
    images.codes.reserve(shape.batch * (pixels + 1) * pixel_bytes);
    images.facts.reserve(shape.batch * (pixels + 1));
    images.ranges.reserve(shape.batch * pieces);
    images.grids.reserve(shape.batch);
    images.zeros.reserve(shape.channels);
    std::fill_n(images.zeros.data(), shape.channels, 0.f);
  }

  // Calls body(item, image, first pixel, end pixel).
  template <class Body>
  void share_pieces(Member& member, const Body& body) const {
    member.share(shape.batch * pieces, [&](int64_t item) {
      const int64_t first = item % pieces * kPixelsAtOnce;
      body(item, item / pieces, first, std::min(pixels, first + kPixelsAtOnce));
    });
  }

  void round(Member& member, const float* x) const {
    const auto values = [&](int64_t image, int64_t pixel) { return x + (image * pixels + pixel) * shape.channels; };
    const auto round_pixel = [&](const float* from, int64_t image, int64_t pixel) {
      const int64_t place = image * (pixels + 1) + pixel;
      images.facts.data()[place] = kernels.int8.round(from, nullptr, shape.channels, images.grids.data()[image],
                                                      images.codes.data() + place * pixel_bytes, span_bytes);
    };
    const bool is_static = projection.rounding == kStatic;
    if (!is_static) {
      share_pieces(member, [&](int64_t item, int64_t image, int64_t first, int64_t end) {
        images.ranges.data()[item] =
            kernels.int8.find_range(values(image, first), nullptr, (end - first) * shape.channels);
      });
    }
    member.share(shape.batch, [&](int64_t image) {
      Range range;
      for (int64_t piece = 0; !is_static && piece < pieces; ++piece)
        range.include(images.ranges.data()[image * pieces + piece]);
      images.grids.data()[image] = is_static ? projection.grid : spanning(range);
      round_pixel(images.zeros.data(), image, pixels);
    });
    share_pieces(member, [&](int64_t, int64_t image, int64_t first, int64_t end) {
      for (int64_t pixel = first; pixel < end; ++pixel) round_pixel(values(image, pixel), image, pixel);
    });
  }

  void gather(int64_t position, const Int8Rows& x, int64_t row) const {
    const int64_t image = position / (shape.output[0] * shape.output[1]);
    const int64_t top = position / shape.output[1] % shape.output[0] * shape.stride[0] - shape.padding[0];
    const int64_t left = position % shape.output[1] * shape.stride[1] - shape.padding[1];
    RowFacts facts = {images.grids.data()[image], 0};
    uint8_t* to = x.row(row);
    for (int64_t down = 0; down < shape.window[0]; ++down) {
      for (int64_t across = 0; across < shape.window[1]; ++across) {
        const int64_t i = top + down * shape.dilation[0], j = left + across * shape.dilation[1];
        const bool inside = i >= 0 && i < shape.input[0] && j >= 0 && j < shape.input[1];
        const int64_t place = image * (pixels + 1) + (inside ? i * shape.input[1] + j : pixels);
        const RowFacts& pixel = images.facts.data()[place];
        facts.sum += pixel.sum;
        if (std::isnan(pixel.grid.scale)) facts.grid = pixel.grid;
        const uint8_t* from = images.codes.data() + place * pixel_bytes;
        for (const uint8_t* end = from + pixel_bytes; from < end; from += span_bytes, to += x.step()) {
          span_bytes == kSpan ? std::memcpy(to, from, kSpan) : std::memcpy(to, from, 2 * kSpan);
        }
      }
    }
    x.facts[row] = facts;
  }
};

}  // namespace

// x [batch, *input, channels] to y [batch, *output, outputs].
INC_EXPORT int inc_convolve(const Projection* projection, const Geometry* shape, const float* x, float* y,
                            int threads) {
  return guarded([&] {
    thread_local RoundedImages images;
    const Kernels& kernels = active_kernels();
    const Convolution convolution = {kernels, *projection, *shape, images};
    const int64_t rows = shape->batch * shape->output[0] * shape->output[1], outputs = projection->outputs();
    convolution.reserve();
    const Room* rooms = reserve_rooms(kernels, *projection, rows, threads);
    run_team(threads, [&](Member& member) {
      convolution.round(member, x);
      Chunks(rows, member.count, *projection).run(member, [&](Member& worker, int room, int64_t first, int64_t count) {
        const Staged staged = rooms[room].view(kernels, *projection, count);
        worker.share(ceil_div(count, kInt8TileRows), [&](int64_t tile) {
          for (int64_t row = tile * kInt8TileRows; row < std::min(count, (tile + 1) * kInt8TileRows); ++row) {
            convolution.gather(first + row, staged.whole, row);
          }
        });
        project(kernels, worker, *projection, staged, {y + first * outputs, outputs});
      });
    });
  });
}

}  // namespace inc
