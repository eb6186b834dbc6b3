// With `dot_bytes`, sums are 32 bits wide from the start, and need no care.

struct Dot {
  static constexpr bool kNibblesOnly = false;
  static constexpr int kCenter = 0;

  static INC_INLINE Ints start(const Block&) { return Ints{}; }
  static INC_INLINE Ints add(Ints sums, Ints weights, Ints codes) { return dot_bytes(sums, weights, codes); }
  static INC_INLINE Ints finish(Ints sums, int) { return sums; }
};
