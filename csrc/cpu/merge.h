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
      for (i64 row = run * kRun, last = std::min(rows_, row + kRun); row < last; ++row) {
        if (u64(index[row]) - begin < u64(end - begin)) visit(row, index[row]);
      }
    }
  }

 private:
  static constexpr i64 kRun = 512;
  const i64* index_;
  i64 rows_;
  std::vector<std::pair<i64, i64>> spans_;  // each run's lowest and highest index
};

// sums[i] = the sum, accumulated in float64, of the rows whose index is i.
template <class T>
void sum_rows(Matrix<const T> features, const i64* index, Matrix<T> sums, int threads) {
  const i64 channels = features.columns;
  const Members members(index, features.rows, threads);
  parallel_for(sums.rows, sums.rows / threads + 1, threads, [&, features](i64 begin, i64 end, int) {
    const Buffer<double> buffer((end - begin) * channels);
    double* const exact = buffer.data();
    std::fill_n(exact, (end - begin) * channels, 0.0);
    members.each(begin, end, [=](i64 row, i64 set) {
      double* sum = exact + (set - begin) * channels;
      if (channels == 1) return void(*sum += features.data[row]);
      for (i64 channel = 0; channel < channels; ++channel) sum[channel] += features[row][channel];
    });
    std::copy_n(exact, (end - begin) * channels, sums[begin]);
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
