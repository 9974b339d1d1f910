// Reductions over the rows that share an index. Rows whose index is out of range take no part.
#pragma once

#include <cmath>

#include "matrix.h"
#include "parallel.h"

namespace sparseconv {

// Calls `visit(row, index[row])` for the rows whose index is in [begin, end), in row order. Each
// thread reads every index and acts on its own range, so the result is the same for any number.
template <class Visit>
void for_each_member(const i64* index, i64 rows, i64 begin, i64 end, Visit visit) {
  for (i64 row = 0; row < rows; ++row) {
    if (index[row] >= begin && index[row] < end) visit(row, index[row]);
  }
}

// sums[i] = the sum, accumulated in float64, of the rows whose index is i.
template <class T>
void sum_rows(Matrix<const T> features, const i64* index, Matrix<T> sums, int threads) {
  const i64 channels = features.columns;
  parallel_for(sums.rows, sums.rows / threads + 1, threads, [=](i64 begin, i64 end, int) {
    std::vector<double> exact((end - begin) * channels);
    for_each_member(index, features.rows, begin, end, [&](i64 row, i64 set) {
      double* sum = exact.data() + (set - begin) * channels;
      for (i64 channel = 0; channel < channels; ++channel) sum[channel] += features[row][channel];
    });
    std::copy(exact.begin(), exact.end(), sums[begin]);
  });
}

// winners[i][c] = the lowest row with the greatest channel c among those whose index is i, or
// kNoRow. NaN is greatest, as in torch.
template <class T>
void argmax_rows(Matrix<const T> features, const i64* index, Matrix<i64> winners, int threads) {
  parallel_for(winners.rows, winners.rows / threads + 1, threads, [=](i64 begin, i64 end, int) {
    std::fill(winners[begin], winners[end], kNoRow);
    for_each_member(index, features.rows, begin, end, [=](i64 row, i64 set) {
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
