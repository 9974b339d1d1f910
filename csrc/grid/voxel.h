// The voxel of a point.
#pragma once

#include "portable.h"

namespace sparseconv {

// Coordinates rounded to centimetres often lie exactly on a border. Without this nudge, rounding
// error would pick their side, and a fifth of a survey would change voxel when it is shifted.
constexpr double kBorderNudge = 1e-6;

// Writes `floor((point - origin) / size + nudge)`. False if that is NaN or beyond the site range.
SC_SITE bool voxel_of(double point, double origin, double size, i32* voxel) {
  const double position = (point - origin) / size + kBorderNudge;
  const bool valid = position >= -kMaxCoordinate && position < kMaxCoordinate + 1;
  const i32 truncated = valid ? static_cast<i32>(position) : 0;
  *voxel = truncated - (truncated > position);
  return valid;
}

}  // namespace sparseconv
