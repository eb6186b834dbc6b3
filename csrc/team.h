// How threads share the work of one call.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "openmp.h"

namespace inc {

struct alignas(64) Counter {
  std::atomic<int64_t> value{0};
};

// Starts to take memory that is soon written away from the cores that last read it. Otherwise the next atomic waits.
template <class T>
void claim(const T* values, int64_t count) {
  for (int64_t index = 0; index < count; index += 64 / sizeof(T)) {
#ifdef __x86_64__
    asm("prefetchw %0" : : "m"(values[index]));
#else
    __builtin_prefetch(values + index, 1);
#endif
  }
}

struct Team {
  explicit Team(int threads) : cursors(2 * threads) {}
  Counter arrivals;
  std::vector<Counter> cursors;  // Two a member: one in use, and one being cleared for the next phase.
};

class Member {
 public:
  Member(Team& team, int index, int count) : index(index), count(count), team_(team) {}

  // Calls work(i) for each i below `items`, then waits for the others. Every member must make the same calls.
  // Each runs through a stretch of its own, which keeps its reads in one stream, then helps the slower ones.
  template <class Work>
  void share(int64_t items, const Work& work) {
    if (count == 1) {
      for (int64_t item = 0; item < items; ++item) work(item);
      return;
    }
    const int parity = phases_++ & 1;
    team_.cursors[2 * index + !parity].value.store(0, std::memory_order_relaxed);
    for (int step = 0; step < count; ++step) {
      const int owner = (index + step) % count;
      const int64_t first = items * owner / count, length = items * (owner + 1) / count - first;
      std::atomic<int64_t>& cursor = team_.cursors[2 * owner + parity].value;
      while (cursor.load(std::memory_order_relaxed) < length) {
        const int64_t taken = cursor.fetch_add(1, std::memory_order_relaxed);
        if (taken < length) work(first + taken);
      }
    }
    wait();
  }

  // For light work on each row: several at a time, so that taking one does not cost as much as doing it.
  template <class Work>
  void share_rows(int64_t rows, const Work& work) {
    const int64_t each = std::clamp<int64_t>(rows / (4 * count), 1, 8);
    share((rows + each - 1) / each, [&](int64_t item) {
      for (int64_t row = item * each; row < std::min(rows, (item + 1) * each); ++row) work(row);
    });
  }

  // For steps that this member takes without the others.
  Member by_itself() const { return {team_, 0, 1}; }

  const int index, count;

 private:
  // OpenMP's own barrier makes a system call each time.
  void wait() {
    team_.arrivals.value.fetch_add(1, std::memory_order_acq_rel);
    for (int64_t spins = 0; team_.arrivals.value.load(std::memory_order_acquire) < phases_ * count; ++spins) {
      if (spins > kSpinsBeforeYield) std::this_thread::yield();
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

  static constexpr int kSpinsBeforeYield = 500;
  Team& team_;
  int64_t phases_ = 0;
};

// Runs body(member) on up to `threads` threads. The body must not throw.
template <class Body>
void run_team(int threads, const Body& body) {
  Team team(threads);
  if (threads > 1 && openmp.is_bound()) {
    auto join = [&] {
      Member member(team, openmp.thread_index(), openmp.thread_count());
      body(member);
    };
    return openmp.run([](void* task) { (*static_cast<decltype(join)*>(task))(); }, &join, threads);
  }
  Member alone(team, 0, 1);
  body(alone);
}

}  // namespace inc
