#include "triangulation.h"

#include <array>
#include <cmath>
#include <stdexcept>
#include <tuple>

#include "sorting.h"

namespace sparseconv {
namespace {

constexpr int kFractionBits = 8;
constexpr double kScale = 1 << kFractionBits;
constexpr double kSliver = 0.25;    // A sliver's widest angle has a smaller sine.
constexpr double kSlopeRadius = 8;  // Triangles with larger circumcircles give a vertex no slope.

struct Position {
  i64 x, y;

  bool operator<(Position other) const { return x < other.x || (x == other.x && y < other.y); }
  Position operator-(Position other) const { return {x - other.x, y - other.y}; }
};

i128 cross(Position a, Position b) { return i128{a.x} * b.y - i128{a.y} * b.x; }
i128 square(Position a) { return i128{a.x} * a.x + i128{a.y} * a.y; }

// Whether `p` is to the left of the line from `a` to `b`. One on the line counts as if it were
// moved a little along x, and far less along y.
bool is_left(Position a, Position b, Position p) {
  const i128 area = cross(b - a, p - a);
  return area ? area > 0 : a.y != b.y ? a.y > b.y : b.x > a.x;
}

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

i32 next(i32 edge) { return edge % 3 == 2 ? edge - 2 : edge + 1; }
i32 previous(i32 edge) { return edge % 3 == 0 ? edge + 2 : edge - 1; }

// The positions of the vertices, and then those of the frame.
class Positions {
 public:
  Positions(Matrix<const double> vertices, double reach) : positions_(vertices.rows + 3) {
    for (i64 row = 0; row < vertices.rows; ++row) {
      const double* const vertex = vertices[row];
      if (!(std::abs(vertex[0]) <= kMaxSurfaceCoordinate &&
            std::abs(vertex[1]) <= kMaxSurfaceCoordinate))
        throw std::invalid_argument("vertices are not finite, or lie over 2^28 from zero");
      const Position found = positions_[row] = rounded(vertex);
      if (row == 0) low_ = high_ = found;
      low_ = {std::min(low_.x, found.x), std::min(low_.y, found.y)};
      high_ = {std::max(high_.x, found.x), std::max(high_.y, found.y)};
    }
    const i64 margin = reach * kScale + 1;
    low_ = low_ - Position{margin, margin}, high_ = high_ - Position{-margin, -margin};
    const i64 side = std::max(high_.x - low_.x, high_.y - low_.y);
    cell_bits_ = bit_width(side >> kFractionBits);
    // Every place in the box is nearer to any vertex than to the frame.
    const Position corner = low_ - Position{side, side};
    positions_[vertices.rows] = corner;
    positions_[vertices.rows + 1] = {corner.x + 5 * side, corner.y};
    positions_[vertices.rows + 2] = {corner.x, corner.y + 5 * side};
  }

  static Position rounded(const double* place) {
    const auto round = [](double value) {
      const double scaled = value * kScale + 0.5;
      const i64 truncated = scaled;
      return truncated - (truncated > scaled);
    };
    return {round(place[0]), round(place[1])};
  }

  Position operator[](i64 vertex) const { return positions_[vertex]; }

  // Whether a place is in the box of the vertices, widened by the reach.
  bool covers(const double* place) const {
    const double x = place[0] * kScale, y = place[1] * kScale;
    return x >= low_.x && x <= high_.x && y >= low_.y && y <= high_.y;
  }

  // A key for the Z-order curve, along which near positions mostly stay near.
  int curve_bits() const { return 2 * cell_bits_; }
  u64 on_curve(Position position) const {
    const auto spread = [](u64 bits) {
      bits = (bits | bits << 16) & 0x0000ffff0000ffff,
      bits = (bits | bits << 8) & 0x00ff00ff00ff00ff;
      bits = (bits | bits << 4) & 0x0f0f0f0f0f0f0f0f,
      bits = (bits | bits << 2) & 0x3333333333333333;
      return (bits | bits << 1) & 0x5555555555555555;
    };
    const Position offset = position - low_;
    return spread(offset.x >> kFractionBits) << 1 | spread(offset.y >> kFractionBits);
  }

 private:
  Buffer<Position> positions_;
  Position low_{}, high_{};
  int cell_bits_;
};

[[noreturn]] void refuse_edges() { throw std::invalid_argument("edges are not a triangulation"); }

// The first half-edge of the triangle that holds a place, found by walking from another's.
i32 locate(const Positions& positions, const HalfEdge* edges, i64 count, i32 start,
           Position place) {
  const auto is_beyond = [&](i32 edge, i32 after) {
    return !is_left(positions[edges[edge].origin], positions[edges[after].origin], place);
  };
  for (i32 first = start; count--;) {
    const i32 exit = is_beyond(first, first + 1)       ? first
                     : is_beyond(first + 1, first + 2) ? first + 1
                     : is_beyond(first + 2, first)     ? first + 2
                                                       : kNoRow;
    if (exit == kNoRow) return first;
    if (edges[exit].twin == kNoRow) break;
    first = edges[exit].twin / 3 * 3;
  }
  refuse_edges();
}

// A triangle's plane and its circumcircle.
struct Facet {
  const double* corner;
  double area, slope[2], centre[2], radius;
  bool is_sliver;

  Facet() = default;

  Facet(const double* a, const double* b, const double* c) : corner(a) {
    const double ux = b[0] - a[0], uy = b[1] - a[1], uz = b[2] - a[2];
    const double vx = c[0] - a[0], vy = c[1] - a[1], vz = c[2] - a[2];
    const double u = ux * ux + uy * uy, v = vx * vx + vy * vy;
    const double w = (ux - vx) * (ux - vx) + (uy - vy) * (uy - vy);
    area = std::max(ux * vy - uy * vx, 1e-12);  // It is twice the area, as the rest needs.
    slope[0] = (uz * vy - vz * uy) / area, slope[1] = (vz * ux - uz * vx) / area;
    const double x = (u * vy - v * uy) / (2 * area), y = (v * ux - u * vx) / (2 * area);
    centre[0] = a[0] + x, centre[1] = a[1] + y, radius = std::sqrt(x * x + y * y);
    is_sliver = std::sqrt(std::max({u, v, w})) <= 2 * radius * kSliver;
  }
};

class Interpolator {
 public:
  Interpolator(const Tin& tin, const Positions& positions, double run)
      : tin_(tin), positions_(positions), run_(run) {}

  void at(const double* place, double* result, double* support) {
    double box[4] = {place[0] - tin_.reach, place[1] - tin_.reach, place[0] + tin_.reach,
                     place[1] + tin_.reach};
    result[0] = result[1] = NAN, result[2] = 0;
    if (positions_.covers(place)) {
      const Position position = Positions::rounded(place);
      const i32 first =
          locate(positions_, tin_.edges, tin_.edge_count, std::max(first_, 0), position);
      if (first != std::exchange(first_, first)) facet_ = facet_at(first);
      double distance = 0;
      if (is_real(first) && !facet_.is_sliver && 2 * facet_.radius <= tin_.reach) {
        const auto gap = [&](int at) {
          const double* const vertex = tin_.vertices[vertex_at(first + at)];
          const double x = place[0] - vertex[0], y = place[1] - vertex[1];
          return x * x + y * y;
        };
        result[0] = level(facet_.corner, facet_.slope, place, 1);
        result[1] = std::sqrt(std::min({gap(0), gap(1), gap(2)})), result[2] = 1;
      } else {
        distance = extrapolate(place, position, result) + 2 * kSlopeRadius;
      }
      for (int axis = 0; axis < 2; ++axis) {
        const double centre = facet_.centre[axis], own = place[axis];
        box[axis] = std::max(box[axis], std::min(centre - facet_.radius, own - distance));
        box[2 + axis] = std::min(box[2 + axis], std::max(centre + facet_.radius, own + distance));
      }
    }
    if (support) std::copy_n(box, 4, support);
  }

 private:
  static double level(const double* from, const double* slope, const double* place, double share) {
    return from[2] + share * (slope[0] * (place[0] - from[0]) + slope[1] * (place[1] - from[1]));
  }

  i32 vertex_at(i32 edge) const { return tin_.edges[edge].origin; }

  bool is_real(i32 first) const {
    const i32 last = std::max({vertex_at(first), vertex_at(first + 1), vertex_at(first + 2)});
    return last < tin_.vertices.rows;
  }

  // One that has a corner of the frame gives only its circle.
  Facet facet_at(i32 first) const {
    double frame[3][3];
    const double* corners[3];
    for (int at = 0; at < 3; ++at) {
      const i32 vertex = vertex_at(first + at);
      const Position position = positions_[vertex];
      frame[at][0] = position.x / kScale, frame[at][1] = position.y / kScale, frame[at][2] = 0;
      corners[at] = vertex < tin_.vertices.rows ? tin_.vertices[vertex] : frame[at];
    }
    return Facet(corners[0], corners[1], corners[2]);
  }

  // Calls `body` with each half-edge that starts where this one does, which is not on the frame.
  template <class Body>
  void each_spoke(i32 start, Body body) const {
    i32 edge = start;
    i64 left = tin_.edge_count;
    do {
      body(edge);
      edge = tin_.edges[previous(edge)].twin;
      if (edge == kNoRow || left-- == 0) refuse_edges();
    } while (edge != start);
  }

  // Returns the distance to the nearest vertex. In a Delaunay triangulation, every other vertex
  // has a neighbour that is nearer.
  double extrapolate(const double* place, Position position, double* result) {
    const auto rank = [&](i32 edge) {
      const Position vertex = positions_[vertex_at(edge)];
      return std::tuple(square(vertex - position), vertex);
    };
    const auto is_nearer = [&](i32 one, i32 other) { return rank(one) < rank(other); };
    i32 nearest = std::min({first_, first_ + 1, first_ + 2}, is_nearer);
    if (vertex_at(nearest) >= tin_.vertices.rows) return tin_.reach;
    if (nearest_ != kNoRow) nearest = std::min(nearest, nearest_, is_nearer);
    for (i32 from = kNoRow; from != nearest;) {
      from = nearest;
      each_spoke(from, [&](i32 edge) { nearest = std::min(nearest, next(edge), is_nearer); });
    }
    nearest_ = nearest;

    const double* const vertex = tin_.vertices[vertex_at(nearest)];
    const double distance = std::hypot(place[0] - vertex[0], place[1] - vertex[1]);
    if (distance > tin_.reach) return tin_.reach;
    double area = 1e-12, slope[2] = {};
    each_spoke(nearest, [&](i32 edge) {
      const Facet facet = facet_at(edge / 3 * 3);
      if (!is_real(edge / 3 * 3) || facet.is_sliver || facet.radius > kSlopeRadius) return;
      area += facet.area;
      for (int axis = 0; axis < 2; ++axis) slope[axis] += facet.slope[axis] * facet.area;
    });
    result[0] = level(vertex, slope, place, run_ / std::max(distance, run_) / area);
    result[1] = distance;
    return distance;
  }

  const Tin& tin_;
  const Positions& positions_;
  double run_;
  i32 first_ = kNoRow,
      nearest_ = kNoRow;  // These are of the last place, and start the next search.
  Facet facet_;
};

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
  std::vector<i32> suspects;  // triangles that have the new vertex as their last corner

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
        suspects.push_back(parts[part]);
      }
      while (!suspects.empty()) {
        const i32 own = suspects.back(), twin = edges[own].twin;
        if (twin == kNoRow || !is_in_circle(position_at(twin), position_at(next(twin)),
                                            position_at(previous(twin)), position)) {
          suspects.pop_back();
          continue;
        }
        const HalfEdge left = edges[next(twin)], right = edges[previous(twin)],
                       side = edges[own + 1];
        const i32 other = twin / 3 * 3;
        set(own, left), set(other, right), set(other + 1, side);
        edges[own + 1] = {right.origin, other + 2}, edges[other + 2] = {vertex, own + 1};
        suspects.push_back(other);
      }
    }
  }
  return size;
}

void interpolate(const Tin& tin, Matrix<const double> places, double run, Matrix<double> result,
                 double* supports, int threads) {
  const auto is_valid = [&](HalfEdge edge) {
    return edge.origin >= 0 && edge.origin < tin.vertices.rows + 3 && edge.twin >= kNoRow &&
           edge.twin < tin.edge_count;
  };
  if (tin.edge_count < 3 || tin.edge_count % 3 ||
      !std::all_of(tin.edges, tin.edges + tin.edge_count, is_valid))
    refuse_edges();
  const Positions positions(tin.vertices, tin.reach);
  const Buffer<i32> order(places.rows);
  const auto key_of = [&](i64 row) {
    return positions.covers(places[row]) ? positions.on_curve(Positions::rounded(places[row])) : 0;
  };
  sort_rows(places.rows, positions.curve_bits(), threads, key_of, order.data());
  parallel_for(places.rows, 4 * kRowGrain, threads, [&](i64 begin, i64 end, int) {
    Interpolator interpolator(tin, positions, run);
    for (i64 at = begin; at < end; ++at)
      interpolator.at(places[order[at]], result[order[at]], offset(supports, 4 * i64{order[at]}));
  });
}

}  // namespace sparseconv
