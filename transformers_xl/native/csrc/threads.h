// Parallel regions on PyTorch's own thread pool. A second pool would compete with it for the cores.
//
// This library links no OpenMP runtime. The loader finds these functions in the one that PyTorch has loaded.
#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "simd.h"

extern "C" {
void GOMP_parallel(void (*function)(void*), void* argument, unsigned threads, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num();
int omp_get_num_threads();
}

struct Range {
  Size begin, end;
};

struct Thread {
  int index, count;

  // This thread's share of `total` items, cut at multiples of `step`.
  Range share(Size total, Size step = 1) const {
    const Size steps = (total + step - 1) / step;
    return {std::min(total, steps * index / count * step), std::min(total, steps * (index + 1) / count * step)};
  }

  void barrier() const { GOMP_barrier(); }
};

// Calls `function(Thread)` on at most `threads` threads. It must not throw, so callers allocate memory first.
template <class Function>
void in_parallel(Size threads, Function function) {
  auto start = [](void* argument) {
    (*static_cast<Function*>(argument))(Thread{omp_get_thread_num(), omp_get_num_threads()});
  };
  GOMP_parallel(start, &function, threads, 0);
}

// Calls `function(item, thread index)` for each item. A thread takes the next item when it is free.
template <class Function>
void for_each_item(Size threads, Size items, Function function) {
  std::atomic<Size> next{0};
  in_parallel(std::max<Size>(1, std::min(threads, items)), [&](Thread thread) {
    for (Size item; (item = next++) < items;) function(item, thread.index);
  });
}

// Working memory that starts at a cache line. Its content is undefined.
template <class Element = float>
class Scratch {
 public:
  explicit Scratch(Size count) : bytes_(new char[count * sizeof(Element) + 63]) {}
  operator Element*() const { return reinterpret_cast<Element*>(round_up(reinterpret_cast<Size>(bytes_.get()), 64)); }

 private:
  std::unique_ptr<char[]> bytes_;
};
