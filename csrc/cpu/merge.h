// Reductions over the rows that share an index. Rows whose index is out of range take no part.
#pragma once

#include <cmath>

#include "matrix.h"
#include "memory.h"
#include "parallel.h"

namespace sparseconv {

// Each thread takes a range of the indices and visits their rows in row order, so a result is the
// same for any number of threads. It passes over each run of rows that has none of its indices.
class Members {
 public:
  Members(const i64* index, i64 rows, int threads)
      : index_(index), rows_(rows), spans_(divide_up(rows, kRun)) {
    parallel_for(spans_.size(), 16, threads, [&](i64 begin, i64 end, int) {
      for (i64 run = begin; run < end; ++run) {
        i64 low = index[run * kRun], high = low;
        for (i64 row = run * kRun; row < std::min(rows, (run + 1) * kRun); ++row) {
          low = std::min(low, index[row]), high = std::max(high, index[row]);
        }
        spans_[run] = {low, high};
      }
    });
  }

  // Calls `visit(row, index[row])` for the rows whose index is in [begin, end).
  template <class Visit>
  void each(i64 begin, i64 end, Visit visit) const {
    const i64* const index = index_;
    for (std::size_t run = 0; run < spans_.size(); ++run) {
      if (spans_[run].second < begin || spans_[run].first >= end) continue;
      i64 members[kRun], count = 0;  // Listed first, since a branch on each could not be predicted.
      for (i64 row = run * kRun, last = std::min(rows_, row + kRun); row < last; ++row) {
        members[count] = row, count += u64(index[row]) - begin < u64(end - begin);
      }
      for (i64 at = 0; at < count; ++at) visit(members[at], index[members[at]]);
    }
  }

 private:
  static constexpr i64 kRun = 512;
  const i64* index_;
  i64 rows_;
  std::vector<std::pair<i64, i64>> spans_;  // each run's lowest and highest index
};

// sums[i] = the sum, accumulated in float64, of the rows whose index is i. Unless `sizes` is null,
// sizes[i] = their number or else one, and divides the sum.
template <class T>
void sum_rows(Matrix<const T> features, const i64* index, Matrix<T> sums, T* sizes, int threads) {
  if (features.columns == 0 && !sizes) return;
  const i64 channels = features.columns, width = channels + 1;  // The last counts the rows.
  const Members members(index, features.rows, threads);
  parallel_for(sums.rows, sums.rows / threads + 1, threads, [=, &members](i64 begin, i64 end, int) {
    const Buffer<double> buffer((end - begin) * width);
    double* const exact = buffer.data();
    std::fill_n(exact, (end - begin) * width, 0.0);
    const auto run = [&](auto channels) {
      members.each(begin, end, [=](i64 row, i64 set) {
        double* const sum = exact + (set - begin) * (channels + 1);
        for (i64 c = 0; c < channels; ++c) sum[c] += features.data[row * channels + c];
        sum[channels] += 1;
      });
      for (i64 set = begin; set < end; ++set) {
        const double* const sum = exact + (set - begin) * (channels + 1);
        const double size = sizes ? std::max(sum[channels], 1.0) : 1;
        if (sizes) sizes[set] = size;
        for (i64 c = 0; c < channels; ++c) sums.data[set * channels + c] = sum[c] / size;
      }
    };
    channels == 1 ? run(std::integral_constant<i64, 1>{}) : run(channels);
  });
}

// winners[i][c] = the lowest row with the greatest channel c among those whose index is i, or
// kNoRow. NaN is greatest, as in torch.
template <class T>
void argmax_rows(Matrix<const T> features, const i64* index, Matrix<i64> winners, int threads) {
  const Members members(index, features.rows, threads);
  parallel_for(winners.rows, winners.rows / threads + 1, threads, [&](i64 begin, i64 end, int) {
    std::fill(winners[begin], winners[end], kNoRow);
    members.each(begin, end, [=](i64 row, i64 set) {
      for (i64 channel = 0; channel < features.columns; ++channel) {
        i64& winner = winners[set][channel];
        if (winner == kNoRow) winner = row;
        const T best = features[winner][channel];
        if (!std::isnan(best) && !(features[row][channel] <= best)) winner = row;
      }
    });
  });
}

}  // namespace sparseconv
