// Finding repeated sites needs no neighbours, and so no bricks. Rows are dealt by their hash into
// parts small enough for a cache, and each part is then searched by one thread, with no atomics.
#include <utility>

#include "memory.h"
#include "parallel.h"
#include "sites.h"

namespace sparseconv {
namespace {

constexpr i64 kPartRows = 4096, kMaxParts = 1024, kMaxRanges = 256;

struct Entry {
  u32 hash;
  i32 row;
};

template <int D>
u32 hash_of(const i32* site) {
  u64 hash = 0;
  for (int axis = 0; axis <= D; ++axis) hash = (hash + site[axis]) * 0x9e3779b97f4a7c15;
  return (hash ^ hash >> 32) * 0xd6e8feb86659fd93 >> 32;
}

// lowest[row] = the lowest row with the same coordinates.
template <int D>
void find_lowest(Coords coords, i32* lowest, int threads) {
  const i64 parts = std::min(divide_up(coords.rows, kPartRows), kMaxParts);
  const i64 grain = std::max(kRowGrain, divide_up(coords.rows, kMaxRanges));
  const i64 ranges = divide_up(coords.rows, grain);
  const auto part_of = [=](u32 hash) { return u64{hash} * parts >> 32; };

  std::vector<i64> places(ranges * parts), starts(parts + 1);
  parallel_for(coords.rows, grain, threads, [&, coords](i64 begin, i64 end, int) {
    i64* const counts = &places[begin / grain * parts];
    for (i64 row = begin; row < end; ++row) {
      ++counts[part_of(lowest[row] = hash_of<D>(coords.data + row * (1 + D)))];
    }
  });
  for (i64 part = 0, total = 0; part < parts; starts[++part] = total) {
    for (i64 range = 0; range < ranges; ++range) {
      total += std::exchange(places[range * parts + part], total);
    }
  }
  const Buffer<Entry> dealt(coords.rows);
  Entry* const entries = dealt.data();
  parallel_for(coords.rows, grain, threads, [&, entries](i64 begin, i64 end, int) {
    i64* const next = &places[begin / grain * parts];
    for (i32 row = begin; row < end; ++row) {
      const u32 hash = std::exchange(lowest[row], row);
      entries[next[part_of(hash)]++] = {hash, row};
    }
  });

  parallel_for(parts, 1, threads, [&, coords, entries](i64 part, i64, int) {
    const Entry *const begin = entries + starts[part], *const end = entries + starts[part + 1];
    const u32 size = std::min<i64>(4 * (end - begin) + 1, u32(-1));
    std::vector<Entry> slots(size, {0, kNoRow});
    const auto same = [=](i32 one, i32 other) {
      i32 difference = 0;
      for (int axis = 0; axis <= D; ++axis) difference |= coords[one][axis] ^ coords[other][axis];
      return difference == 0;
    };
    // The first entry that `matches`, which is the entry itself if no earlier one does.
    const auto first_like = [&](Entry entry, auto matches) {
      u32 at = u64{u32(entry.hash * parts)} * size >> 32;  // From what the part left of the hash.
      while (slots[at].row != kNoRow && !(slots[at].hash == entry.hash && matches(slots[at].row))) {
        at = at + 1 == size ? 0 : at + 1;
      }
      if (slots[at].row == kNoRow) slots[at] = entry;
      return slots[at].row;
    };

    // Equal hashes are first taken on trust, so that their coordinates can be fetched together.
    std::vector<std::pair<Entry, i32>> repeats(end - begin + 1);
    i64 count = 0;
    for (const Entry* entry = begin; entry != end; ++entry) {
      repeats[count] = {*entry, first_like(*entry, [](i32) { return true; })};
      count += repeats[count].second != entry->row;
    }
    for (i64 index = 0; index < count; ++index) {
      const auto [entry, likely] = repeats[index];
      const auto [later, its_likely] = repeats[std::min(index + 12, count)];
      __builtin_prefetch(coords[later.row]), __builtin_prefetch(coords[its_likely]);
      __builtin_prefetch(lowest + later.row, 1);
      const auto matches = [&, own = entry.row](i32 row) { return same(row, own); };
      lowest[entry.row] = matches(likely) ? likely : first_like(entry, matches);
    }
  });
}

}  // namespace

i64 distinct(Coords coords, i64* first, i64* inverse, int threads) {
  const Buffer<i32> buffer(coords.rows), numbers(coords.rows);
  i32 *const lowest = buffer.data(), *const number = numbers.data();
  with_dimensions(coords,
                  [&](auto dimensions) { find_lowest<dimensions()>(coords, lowest, threads); });
  const PrefixSum sites(coords.rows, threads, [=](i64 row) { return lowest[row] == row; });
  sites.each([=](i64 row, i64 site) { return number[row] = site, lowest[row] == row; });
  parallel_each(coords.rows, threads, [=](i64 row) {
    i64 discarded;
    inverse[row] = number[lowest[row]];
    *(lowest[row] == row ? first + number[row] : &discarded) = row;
  });
  return sites.total();
}

}  // namespace sparseconv
