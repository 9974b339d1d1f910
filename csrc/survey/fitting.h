// Planes and shapes that are fitted to the moments of some points.
#pragma once

#include <cstring>

#include "features.h"

namespace sparseconv {

// The natural logarithm of a positive, normal number. Unlike `std::log`, a loop of it vectorises.
inline float logarithm(float value) {
  i32 bits;
  std::memcpy(&bits, &value, 4);
  const i32 exponent = (bits - 0x3f3504f3) >> 23;  // This leaves a mantissa within sqrt(2) of 1.
  bits -= exponent * (1 << 23);
  std::memcpy(&value, &bits, 4);
  const float ratio = (value - 1) / (value + 1), square = ratio * ratio;
  const float series = 2 + square * (2.f / 3 + square * (2.f / 5 + square * (2.f / 7)));
  return exponent * 0.69314718f + ratio * series;
}

// The sums over some points of 1, x, y, z, xx, yy, zz, xy, yz and zx.
struct Moments {
  double sums[10];

  static Moments of(Point point, double weight = 1) {
    const auto [x, y, z] = point;
    Moments result{1, x, y, z, x * x, y * y, z * z, x * y, y * z, z * x};
    for (double& sum : result.sums) sum *= weight;
    return result;
  }

  template <class Term>
  static Moments total(Rows rows, Term term) {
    Moments result{};
    for (const i32 row : rows) {
      const Moments& added = term(row);
      for (int at = 0; at < 10; ++at) result.sums[at] += added.sums[at];
    }
    return result;
  }
};

// A point's height over it is its dot product with the normal, plus the offset.
struct Plane {
  float normal[3];
  double offset;

  float height_of(Point point) const {
    return normal[0] * point[0] + normal[1] * point[1] + normal[2] * point[2] + offset;
  }
};

// The covariance of some points, with a ridge on its diagonal.
//
// For a flat patch its adjugate is near a multiple of the normal's outer product. So `upward`, the
// adjugate's last column, is along the normal, and unlike an eigenvector it changes smoothly.
struct Covariance {
  Point mean;
  float xx, yy, zz, xy, yz, zx, upward[3];

  Covariance(const Moments& moments, float ridge) {
    const double *sums = moments.sums, share = 1 / sums[0];
    const auto [x, y, z] = mean = {sums[1] * share, sums[2] * share, sums[3] * share};
    xx = float(sums[4] * share - x * x) + ridge, xy = sums[7] * share - x * y;
    yy = float(sums[5] * share - y * y) + ridge, yz = sums[8] * share - y * z;
    zz = float(sums[6] * share - z * z) + ridge, zx = sums[9] * share - z * x;
    upward[0] = xy * yz - yy * zx, upward[1] = xy * zx - xx * yz, upward[2] = xx * yy - xy * xy;
  }

  Plane plane(float scale) const {
    Plane result{{upward[0] * scale, upward[1] * scale, upward[2] * scale}, 0};
    for (int axis = 0; axis < 3; ++axis) result.offset -= result.normal[axis] * mean[axis];
    return result;
  }
};

struct Shape {
  float features[kShapeFeatures];  // thickness, slope, breadth and count
  Plane plane;

  Shape(const Moments& moments, float side) {
    const Covariance c(moments, 1e-4f * side * side);
    const float flat = c.upward[2], spread = c.xx + c.yy + c.zz;
    const float trace = c.yy * c.zz - c.yz * c.yz + c.xx * c.zz - c.zx * c.zx + flat;
    const float determinant = c.upward[0] * c.zx + c.upward[1] * c.yz + flat * c.zz;
    features[0] = logarithm(std::max(1e-6f, determinant / trace * (64 / (side * side)))) / 3;
    features[1] = flat / trace * 2 - 1;
    features[2] = trace / (spread * spread) * 6 - 1;
    features[3] = logarithm(moments.sums[0]) / 2 - 1.5f;
    plane = c.plane(20 / (trace * side));
  }
};

}  // namespace sparseconv
