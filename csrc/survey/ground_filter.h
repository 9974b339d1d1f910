// Finding the points that were taken for ground, and stand far above or below the rest of it.
#pragma once

#include "../cpu/matrix.h"

namespace sparseconv {

struct GroundFilter {
  double metre;   // in the points' unit
  double widest;  // A segment that is wider than this is terrain.
};

// `lowest` is [N, 4]: the x, y and z of each cell's lowest point, and its height over the trend of
// the land. This writes [N, 2], the lowest and the highest that ground can be in each cell.
void ground_bounds(Matrix<const double> lowest, GroundFilter filter, Matrix<double> bounds,
                   int threads);

}  // namespace sparseconv
