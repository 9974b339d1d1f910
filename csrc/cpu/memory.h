// Memory for scratch and for large results.
#pragma once

#include <cstddef>
#include <memory>

#include "../grid/portable.h"

namespace sparseconv {

constexpr i64 kCacheLine = 64;
constexpr i64 kLargeBytes = 1 << 20;

// Uninitialised, and aligned to a cache line at least.
//
// The system clears each fresh page on its first touch, which takes as long as a narrow layer does.
// So blocks of kLargeBytes or more ask for huge pages, and their pages are reused once freed.
class Block {
 public:
  explicit Block(std::size_t bytes);
  Block(const Block&) = delete;
  ~Block();
  void* data() const { return data_; }

 private:
  void* data_;
  char* mapping_ = nullptr;
  std::size_t mapped_ = 0;
  std::unique_ptr<char[]> small_;
};

template <class T>
class Buffer {
 public:
  explicit Buffer(i64 size) : block_(size * sizeof(T)) {}
  T* data() const { return static_cast<T*>(block_.data()); }
  T& operator[](i64 index) const { return data()[index]; }

 private:
  Block block_;
};

}  // namespace sparseconv
