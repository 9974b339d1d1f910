// The coordinate primitives: the logic of csrc/grid, with a thread for each item of work.
// NVRTC compiles this file once for each SC_DIMENSIONS that a program uses.
//
// A kernel's first parameter is its number of items, and every parameter is a pointer or an i64,
// so that one launcher serves them all. Threads share nothing but integer atomics.
#include "../grid/voxel.h"
#include "../grid/window.h"

#define SC_KERNEL extern "C" __global__ void

using namespace sparseconv;

constexpr int D = SC_DIMENSIONS;
using Grid = HashGrid<D>;

// A list of sites is as long as it could need to be, so that the host need not wait for a count.
// Unused rows have this for their sample, and the grid leaves them out.
constexpr i32 kPadding = -kMaxRows - 1;

// What the host reads back, in one copy.
struct Status {
  i32 sites;     // distinct sites
  i32 failures;  // points or sites beyond the range of coordinates
};

SC_SITE i64 item() { return i64{blockIdx.x} * blockDim.x + threadIdx.x; }

// The four phases that build a grid. `places` holds each row's brick, and then its place in `rows`.

SC_KERNEL clear_grid(i64 items, i64* words) {
  if (item() < items) Grid(nullptr, items - 1, words).clear(item());
}

SC_KERNEL insert_rows(i64 rows, const i32* coords, i64* words, i32* places) {
  const i64 row = item();
  if (row >= rows) return;
  places[row] = coords[row * (1 + D)] == kPadding ? kNoRow : Grid(coords, rows, words).insert(row);
}

// Bricks may lie in `rows` in any order, so a counter serves in place of a prefix sum.
SC_KERNEL reserve_bricks(i64 rows, i64* words, Status* status) {
  const i64 row = item();
  if (row >= rows) return;
  const Grid grid(nullptr, rows, words);
  const int count = count_bits(grid.cells[row]);
  grid.starts[row] = count ? atomicAdd(&status->sites, count) : 0;
}

SC_KERNEL place_rows(i64 rows, const i32* coords, i64* words, i32* places) {
  const i64 row = item();
  if (row >= rows || places[row] == kNoRow) return;
  places[row] = Grid(coords, rows, words).place(row, places[row]);
}

// Numbering sites in the order first met: mark each one's lowest row, sum the marks, read the sums.

SC_KERNEL mark_first_rows(i64 rows, i64* words, const i32* places, i32* marks) {
  const i64 row = item();
  if (row >= rows) return;
  marks[row] = places[row] != kNoRow && Grid(nullptr, rows, words).rows[places[row]] == row;
}

SC_KERNEL number_sites(i64 rows, i64* words, const i32* places, const i32* sums, i64* first,
                       i64* inverse) {
  const i64 row = item();
  if (row >= rows || places[row] == kNoRow) return;
  const i32 lowest = Grid(nullptr, rows, words).rows[places[row]];
  inverse[row] = sums[lowest] - 1;
  if (lowest == row) first[sums[row] - 1] = row;
}

// An item is an entry of the table, so a warp's writes are adjacent and none is made twice.
// `window` is the stride and then the offsets.
SC_KERNEL find_neighbours(i64 entries, const i32* coords, i64 rows, i64* words, const i32* queries,
                          i64 count, const i32* window, i32* table) {
  const i64 entry = item();
  if (entry >= entries) return;
  const i32* query = queries + entry % count * (1 + D);
  const i32* offset = window + (1 + entry / count) * D;
  i64 site[1 + D] = {query[0]};
  for (int axis = 0; axis < D; ++axis) {
    site[1 + axis] = i64{query[1 + axis]} * window[axis] + offset[axis];
  }
  table[entry] = Grid(coords, rows, words).row_of(site);
}

// `reversed` is [taps, rows], and already full of kNoRow.
SC_KERNEL reverse_table(i64 entries, const i32* table, i64 columns, i32* reversed, i64 rows) {
  const i64 entry = item();
  if (entry >= entries || table[entry] < 0 || table[entry] >= rows) return;
  reversed[entry / columns * rows + table[entry]] = entry % columns;
}

// Each row gets `room` rows of `list`. `window` is the stride, the shape and the divided offsets.
SC_KERNEL list_reached(i64 rows, const i32* coords, const i32* window, i64 taps, i64 transposed,
                       i64 bounded, i32* list, i64 room, Status* status) {
  const i64 row = item();
  if (row >= rows) return;
  const Division* offsets = reinterpret_cast<const Division*>(window + 2 * D);
  Reach<D> reach{{}, static_cast<i32>(taps), offsets, transposed != 0, bounded != 0, {}};
  for (int axis = 0; axis < D; ++axis) {
    reach.stride[axis] = window[axis];
    reach.shape[axis] = window[D + axis];
  }
  const i32* own = coords + row * (1 + D);
  i32* site = list + row * room * (1 + D);
  const i32* end = site + room * (1 + D);
  for_each_reached(reach, own, [&](const i64* position) {
    if (!write_site<D>(own[0], position, site)) atomicMax(&status->failures, 1);
    site += 1 + D;
  });
  for (; site != end; site += 1 + D) site[0] = kPadding;
}

// `window` is the stride and the shape.
SC_KERNEL list_parents(i64 rows, const i32* coords, const i32* window, i64 bounded, i32* list) {
  const i64 row = item();
  if (row >= rows) return;
  const i32* own = coords + row * (1 + D);
  i32* site = list + row * (1 + D);
  site[0] = own[0];
  for (int axis = 0; axis < D; ++axis) {
    site[1 + axis] = floor_divide(own[1 + axis], window[axis]).quotient;
    if (bounded && site[1 + axis] >= window[D + axis]) site[0] = kPadding;
  }
}

// `lattice` is the origin and then the voxel size.
template <class T>
SC_SITE void quantize(i64 rows, const T* points, const double* lattice, i32* coords,
                      Status* status) {
  const i64 row = item();
  if (row >= rows) return;
  i32* site = coords + row * (1 + D);
  site[0] = 0;
  bool valid = true;
  for (int axis = 0; axis < D; ++axis) {
    valid &= voxel_of(points[row * D + axis], lattice[axis], lattice[D + axis], site + 1 + axis);
  }
  if (!valid) atomicAdd(&status->failures, 1);
}

SC_KERNEL quantize_float(i64 rows, const float* points, const double* lattice, i32* coords,
                         Status* status) {
  quantize(rows, points, lattice, coords, status);
}

SC_KERNEL quantize_double(i64 rows, const double* points, const double* lattice, i32* coords,
                          Status* status) {
  quantize(rows, points, lattice, coords, status);
}
