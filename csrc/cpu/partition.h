// Rows sorted by a number, such as their sample or their attention window.
#pragma once

#include <numeric>
#include <stdexcept>
#include <vector>

#include "../grid/portable.h"

namespace sparseconv {

// Part `p` is the rows whose index is `p`, in their own order. The parts lie one after another.
class Partition {
 public:
  // Rows whose index is out of range are in no part.
  Partition(const i64* index, i64 rows, i64 parts) : rows_(rows), starts_(parts + 2) {
    // Rows mostly come in runs of one index, and counting a run at once is several times faster.
    const auto for_each_run = [&](auto visit) {
      for (i64 begin = 0, end; begin < rows; begin = end) {
        for (end = begin + 1; end < rows && index[end] == index[begin];) ++end;
        if (index[begin] >= 0 && index[begin] < parts) visit(index[begin], begin, end - begin);
      }
    };
    for_each_run([&](i64 part, i64, i64 count) { starts_[part + 2] += count; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for_each_run([&](i64 part, i64 first, i64 count) {
      i32* const to = &rows_[starts_[part + 1]];
      for (i64 at = 0; at < count; ++at) to[at] = first + at;
      starts_[part + 1] += count;
    });
  }

  // The same, for a kernel that would leave a row unwritten if it were in no part.
  static Partition of_every_row(const i64* index, i64 rows, i64 parts) {
    Partition partition(index, rows, parts);
    if (partition.starts_.back() == rows) return partition;
    throw std::invalid_argument("a row's group or sample is out of range");
  }

  const i32* rows(i64 part) const { return rows_.data() + starts_[part]; }
  i64 size(i64 part) const { return starts_[part + 1] - starts_[part]; }

 private:
  std::vector<i32> rows_, starts_;
};

}  // namespace sparseconv
