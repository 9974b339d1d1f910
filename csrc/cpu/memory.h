// Scratch memory, and advice to the kernel about large blocks.
#pragma once

#include <sys/mman.h>

#include <memory>

#include "../grid/portable.h"

namespace sparseconv {

constexpr i64 kCacheLine = 64;

// A fresh block costs a fault on the first touch of each page. Huge pages make those 512 times
// fewer, but many Linux systems give them only on request.
template <class T>
void prefer_huge_pages([[maybe_unused]] T* data, [[maybe_unused]] i64 size) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto begin = (reinterpret_cast<std::uintptr_t>(data) + kPage - 1) / kPage * kPage;
  const auto end = reinterpret_cast<std::uintptr_t>(data + size) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory that starts on a cache line. Aligned by hand, because glibc cannot reuse a
// freed aligned block for another of the same size, and the heap would grow.
template <class T>
class Buffer {
 public:
  explicit Buffer(i64 size) : block_(new char[size * sizeof(T) + kCacheLine]) {
    const auto address = reinterpret_cast<std::uintptr_t>(block_.get());
    data_ = reinterpret_cast<T*>(block_.get() + -address % kCacheLine);
    prefer_huge_pages(data_, size);
  }
  T* data() const { return data_; }
  T& operator[](i64 index) const { return data_[index]; }

 private:
  std::unique_ptr<char[]> block_;
  T* data_;
};

}  // namespace sparseconv
