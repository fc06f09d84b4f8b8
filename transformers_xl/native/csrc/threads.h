// Parallel regions on PyTorch's own thread pool. A second pool would compete with it for the cores.
//
// This library links no OpenMP runtime. Python looks up the functions in the one that PyTorch uses.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <new>

#include "simd.h"

// GCC's interface, which the runtimes of LLVM and Intel also have. `OPENMP_FUNCTIONS` in library.py has their names.
struct OpenMp {
  void (*parallel)(void (*function)(void*), void* argument, unsigned threads, unsigned flags);
  void (*barrier)();
  int (*thread_index)(), (*thread_count)();
};

extern "C" {
__attribute__((visibility("default"))) OpenMp xl_openmp;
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

  void barrier() const { xl_openmp.barrier(); }
};

// Calls `function(Thread)` on at most `threads` threads. It must not throw, so callers allocate memory first.
template <class Function>
void in_parallel(Size threads, Function function) {
  auto start = [](void* argument) {
    (*static_cast<Function*>(argument))(Thread{xl_openmp.thread_index(), xl_openmp.thread_count()});
  };
  xl_openmp.parallel(start, &function, threads, 0);
}

// Calls `function(item, thread index)` for each item. A thread takes the next item when it is free.
template <class Function>
void for_each_item(Size threads, Size items, Function function) {
  std::atomic<Size> next{0};
  in_parallel(std::max<Size>(1, std::min(threads, items)), [&](Thread thread) {
    for (Size item; (item = next++) < items;) function(item, thread.index);
  });
}

// A large block is often new from the system, and its page faults can take as long as the kernel. NumPy does this too.
inline void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] Size bytes) {
#if defined(MADV_HUGEPAGE)
  const Size page = 1 << 21, first = round_up(reinterpret_cast<Size>(block), page);
  if (bytes >= 2 * page)
    madvise(reinterpret_cast<void*>(first), reinterpret_cast<Size>(block) + bytes - first, MADV_HUGEPAGE);
#endif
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
