#include "memory.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "system.h"

namespace sparseconv {
namespace {

constexpr std::size_t kGranule = 64 << 10;
constexpr std::align_val_t kLineAligned{kCacheLine};
constexpr std::size_t kHeapBytes = 8 << 20;
constexpr std::size_t kMaxSpare = 1 << 30;
constexpr std::size_t kMaxExcess = 8 << 20;  // of used and spare together, over the most ever used

bool can_move_pages() { return grow_pages != nullptr; }

// A mapping of another size, with as many of the old one's pages as fit.
Mapping resize(Mapping old, std::size_t size) {
  if (size > old.size) return grow_pages(old, size);
  if (size < old.size) unmap_pages({old.data + size, old.size - size});
  return {old.data, size};
}

class Pool {
 public:
  // Never destroyed, since a tensor may outlive this library's statics.
  static Pool& instance() {
    static Pool& pool = *new Pool;
    return pool;
  }

  Mapping take(std::size_t size) {
    const std::lock_guard<std::mutex> lock(mutex_);
    try {
      return reuse_or_map(size);
    } catch (const std::bad_alloc&) {
      most_used_ = 0, trim();  // Memory is short, so what the caller now frees must go back too.
      return reuse_or_map(size);
    }
  }

  void give(Mapping mapping) {
    const std::lock_guard<std::mutex> lock(mutex_);
    spare_.push_back(can_move_pages() ? mapping : joined_with_spares(mapping));
    used_ -= mapping.size, spare_bytes_ += mapping.size;
    trim();
  }

 private:
  Pool() {
    around_forks([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); });
  }

  // The mapping and the spares on either side of it, which leave the list. Where pages cannot be
  // moved, only this lets the parts of a large block serve as one again.
  Mapping joined_with_spares(Mapping mapping) {
    for (auto spare = spare_.begin(); spare != spare_.end();) {
      if (spare->data + spare->size == mapping.data || mapping.data + mapping.size == spare->data) {
        mapping = {std::min(mapping.data, spare->data), mapping.size + spare->size};
        spare = spare_.erase(spare);
      } else {
        ++spare;
      }
    }
    return mapping;
  }

  Mapping reuse_or_map(std::size_t size) {
    // The smallest that is large enough or else the largest, and of equals the latest freed.
    const auto best = std::min_element(spare_.rbegin(), spare_.rend(), [=](Mapping a, Mapping b) {
      return a.size >= size && b.size >= size ? a.size < b.size : a.size > b.size;
    });
    Mapping found;
    if (best == spare_.rend() || (best->size < size && !can_move_pages())) {
      found = map_pages(size);
    } else {
      // A cut spares huge pages. If pages cannot be moved, even a sliver is kept, to be rejoined.
      const std::size_t cut =
          can_move_pages() ? (size + kHugePage - 1) / kHugePage * kHugePage : size;
      const bool splits = best->size >= cut + (can_move_pages() ? kLargeBytes : kGranule);
      const Mapping head{best->data, splits ? cut : best->size};
      found = resize(head, size);
      spare_bytes_ -= head.size;
      if (splits) {
        *best = {best->data + cut, best->size - cut};
      } else {
        spare_.erase(std::next(best).base());
      }
    }
    most_used_ = std::max(most_used_, used_ += found.size);
    trim();
    return found;
  }

  void trim() {
    // Pages that cannot be moved leave gaps. With no room for those, each pass would map afresh.
    const std::size_t excess = kMaxExcess + (can_move_pages() ? 0 : most_used_ / 4);
    const std::size_t room = most_used_ - std::min(most_used_, used_) + excess;
    while (spare_bytes_ > std::min(kMaxSpare, room)) {
      const auto by_size = [](Mapping a, Mapping b) { return a.size < b.size; };
      const auto smallest = std::min_element(spare_.begin(), spare_.end(), by_size);
      unmap_pages(*smallest);
      spare_bytes_ -= smallest->size, spare_.erase(smallest);
    }
  }

  std::mutex mutex_;
  std::vector<Mapping> spare_;  // oldest first
  std::size_t used_ = 0, most_used_ = 0, spare_bytes_ = 0;
};

enum class Mode { kOn, kOff, kNan };

Mode parse_mode(const std::string& name) {
  if (name.empty() || name == "on") return Mode::kOn;
  if (name == "off") return Mode::kOff;
  if (name == "nan") return Mode::kNan;
  throw std::invalid_argument("SPARSECONV_POOL must be on, off or nan, got '" + name + "'");
}

// The mode that SPARSECONV_POOL named when the first block was made.
Mode mode() {
  static const Mode chosen = [] {
    const char* const name = std::getenv("SPARSECONV_POOL");
    return parse_mode(name ? name : "");
  }();
  return chosen;
}

// Fills memory with a word that reads as NaN in float32 and float64, and as a huge integer.
// All ones would be NaN too, but as an integer that is -1, a valid entry of a neighbour table.
void fill_with_nan(void* data, std::size_t bytes) {
  constexpr i32 kWord = 0x7FFFFFFF;
  std::fill_n(static_cast<i32*>(data), bytes / sizeof(kWord), kWord);
}

// Makes the heap keep a few freed megabytes, which small blocks and small results come from.
//
// glibc hands back any more than twice the largest block that it has seen freed. Since the pool
// takes all large blocks, that would be so little that every pass cleared fresh pages.
bool let_heap_keep_pages() {
  void* volatile const block = std::malloc(kHeapBytes / 2);
  std::free(block);
  return true;
}

}  // namespace

Block::Block(std::size_t bytes) {
  if (bytes >> 62) throw std::bad_alloc();
  [[maybe_unused]] static const bool once = let_heap_keep_pages();
  if (mode() == Mode::kOff) {
    data_ = operator new(bytes, kLineAligned, std::nothrow);
    if (!data_) throw std::bad_alloc();
  } else if (bytes >= kLargeBytes) {
    // Matrices that began at the same place in a page would fight for the same cache sets.
    static std::atomic<unsigned> turn{0};
    const std::size_t shift = turn++ * 9 % 64 * kCacheLine;
    const Mapping mapping =
        Pool::instance().take(((bytes + 64 * kCacheLine) / kGranule + 1) * kGranule);
    mapping_ = mapping.data, mapped_ = mapping.size, data_ = mapping.data + shift;
  } else {  // Aligned by hand, because glibc cannot reuse a freed aligned block for its like.
    char* const start = static_cast<char*>(std::malloc(bytes + kCacheLine));
    if (!start) throw std::bad_alloc();
    heap_.reset(start);
    data_ = start + -reinterpret_cast<std::uintptr_t>(start) % kCacheLine;
  }
  if (mode() == Mode::kNan) fill_with_nan(data_, bytes);
}

Block::~Block() {
  if (mapped_) Pool::instance().give({mapping_, mapped_});
  if (mode() == Mode::kOff) operator delete(data_, kLineAligned);
}

}  // namespace sparseconv
