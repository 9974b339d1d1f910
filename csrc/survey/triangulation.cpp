#include "mesh.h"

namespace sparseconv {
namespace {

// Whether `p` is in the circumcircle of an anticlockwise triangle.
bool is_in_circle(Position a, Position b, Position c, Position p) {
  const Position u = a - p, v = b - p, w = c - p;
  const i64 extent =
      std::abs(u.x) | std::abs(u.y) | std::abs(v.x) | std::abs(v.y) | std::abs(w.x) | std::abs(w.y);
  i128 sign;
  if (extent < 1 << 30) {
    const auto term = [](Position u, Position v, Position w) {
      return i128{u.x * u.x + u.y * u.y} * (v.x * w.y - v.y * w.x);
    };
    sign = term(u, v, w) + term(v, w, u) + term(w, u, v);
  } else {  // The determinant may need 170 bits, so its high and low parts are summed apart.
    constexpr int kLowBits = 41;
    constexpr i128 kLow = (i128{1} << kLowBits) - 1;
    const i128 lifts[] = {square(u), square(v), square(w)};
    const i128 areas[] = {cross(v, w), cross(w, u), cross(u, v)};
    i128 high = 0, low = 0;
    for (int at = 0; at < 3; ++at)
      high += (lifts[at] >> kLowBits) * areas[at], low += (lifts[at] & kLow) * areas[at];
    high += low >> kLowBits;
    sign = high ? high : low & kLow;
  }
  if (sign) return sign > 0;
  // Of four points on one circle, the greatest counts as if it were a little outside.
  const Position greatest = std::max({a, b, c});
  if (greatest < p) return false;
  return !(a < greatest) ? is_left(b, c, p) : !(b < greatest) ? is_left(c, a, p) : is_left(a, b, p);
}

}  // namespace

// Lawson's algorithm: each vertex splits its triangle in three, and edges are flipped around it.
i64 triangulate(Matrix<const double> vertices, double reach, HalfEdge* edges, int threads) {
  const i64 count = vertices.rows;
  const Positions positions(vertices, reach);
  const Buffer<i32> order(count);
  const auto key_of = [&](i64 row) { return positions.on_curve(positions[row]); };
  sort_rows(count, positions.curve_bits(), threads, key_of, order.data());

  const auto set = [edges](i32 edge, HalfEdge value) {
    edges[edge] = value;
    if (value.twin != kNoRow) edges[value.twin].twin = edge;
  };
  const auto position_at = [&](i32 edge) { return positions[edges[edge].origin]; };
  for (int at = 0; at < 3; ++at) set(at, {i32(count + at), kNoRow});
  i32 size = 3, first = 0;
  std::vector<i32> to_check;  // triangles that have the new vertex as their last corner

  // An even sample goes first, and then ever denser ones, so that few edges are ever flipped.
  constexpr i64 kDenser = 8;
  i64 coarsest = 1;
  while (coarsest * kDenser < count) coarsest *= kDenser;
  for (i64 step = coarsest; step; step /= kDenser) {
    for (i64 at = 0; at < count; at += step) {
      if (step < coarsest && at / step % kDenser == 0) continue;
      const i32 vertex = order[at];
      const Position position = positions[vertex];
      first = locate(positions, edges, size, first, position);
      const auto is_at = [&](i32 edge) { return square(position_at(edge) - position) == 0; };
      if (is_at(first) || is_at(first + 1) || is_at(first + 2)) continue;

      const HalfEdge sides[] = {edges[first], edges[first + 1], edges[first + 2]};
      const i32 parts[] = {first, size, size + 3};
      size += 6;
      for (int part = 0; part < 3; ++part) {
        set(parts[part], sides[part]);
        edges[parts[part] + 1] = {sides[(part + 1) % 3].origin, parts[(part + 1) % 3] + 2};
        edges[parts[part] + 2] = {vertex, parts[(part + 2) % 3] + 1};
        to_check.push_back(parts[part]);
      }
      while (!to_check.empty()) {
        const i32 own = to_check.back(), twin = edges[own].twin;
        if (twin == kNoRow || !is_in_circle(position_at(twin), position_at(next(twin)),
                                            position_at(previous(twin)), position)) {
          to_check.pop_back();
          continue;
        }
        const HalfEdge left = edges[next(twin)], right = edges[previous(twin)],
                       side = edges[own + 1];
        const i32 other = twin / 3 * 3;
        set(own, left), set(other, right), set(other + 1, side);
        edges[own + 1] = {right.origin, other + 2}, edges[other + 2] = {vertex, own + 1};
        to_check.push_back(other);
      }
    }
  }
  return size;
}

}  // namespace sparseconv
