// Choosing one point in each cell of a grid.
#pragma once

#include <array>

#include "../cpu/matrix.h"

namespace sparseconv {

struct Thinning {
  std::array<double, 3> origin, sides;  // With an infinite side, that axis is ignored.
  bool takes_lowest;                    // or else the point nearest to the middle of the cell
};

// `points` are the first three columns. This writes the chosen rows and each point's position among
// those, and returns their count.
//
// The rows are in narrow bands along x, so that near points stay near. Neither that order nor the
// choice depends on the order of the points, unless some coincide.
i64 thin(Matrix<const double> points, const Thinning& grid, i64* rows, i64* index, int threads);

}  // namespace sparseconv
