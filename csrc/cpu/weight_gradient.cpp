// A task owns a slab of the rows and a run of the taps, and sums into memory of its own. It gathers
// a chunk of one tap's pairs into two small dense matrices and multiplies them. Its taps advance
// through the slab together, so the rows that they share are still in cache. The slabs' sums are
// added in a fixed order.
#include <cstdlib>
#include "convolution.h"

namespace sparseconv {
namespace {
i64 knob(const char* n, i64 d) { const char* v = getenv(n); return v ? atol(v) : d; }

#define kChunkBytes knob("CHUNK", 16 << 10)  // one panel of a chunk: half of a small L1 cache
#define kSumsBytes knob("SUMS", 256 << 10)  // the sums of one task: well within an L2 cache
#define kSlabRows knob("SLAB", 512)         // the least that pays for a slab's own sums
constexpr i64 kTasksPerThread = 8;
constexpr i64 kStrideRows = 256;  // how far one tap may run ahead of the others
constexpr i64 kScanRows = 32;     // table entries compacted between checks for a full chunk

}  // namespace

template <class T>
void weight_gradient(Matrix<const T> input, Matrix<const T> grad, Matrix<const i32> table,
                     Weight<T> result, const Kernels<T>& kernels, int threads) {
  const Panels panels(result.outputs, kernels);
  const i64 tap_size = odd_lines<T>(result.groups * result.inputs * panels.padded);
  const i64 run_taps = even_part(result.taps, kSumsBytes / sizeof(T) / tap_size);
  const i64 runs = divide_up(result.taps, run_taps);
  const i64 slabs = std::clamp<i64>(grad.rows / kSlabRows, 1,
                                    divide_up(kTasksPerThread * threads, runs));
  const i64 slab_rows = divide_up(grad.rows, slabs);
  const Buffer<T> all_sums(slabs * result.taps * tap_size);  // [slab, tap, group, input, output]

  const i64 chunk = std::min<i64>(kChunkBytes / sizeof(T) / panels.step, 128);
  const i64 room = chunk + kScanRows;
  const i64 inputs_stride = odd_lines<T>(result.inputs);
  const i64 dense_size = odd_lines<T>(room * (inputs_stride + panels.step));
  const i64 list_size = odd_lines<i32>(room);
  const Buffer<T> all_dense(threads * dense_size);
  const Buffer<i32> all_lists(threads * 2 * list_size);

  parallel_for(slabs * runs, 1, threads, [&](i64 task, i64, int worker) {
    T* const inputs = &all_dense[worker * dense_size];
    T* const panel = inputs + room * inputs_stride;
    i32* const sources = &all_lists[worker * 2 * list_size];
    i32* const targets = sources + list_size;
    const auto add_chunk = [&](i64 pairs, T* sums) {
      for (i64 group = 0; group < result.groups; ++group) {
        kernels.gather_rows({input.data + group * result.inputs, input.columns, sources, pairs,
                             result.inputs, inputs, inputs_stride});
        for (i64 first = 0; first < panels.padded; first += panels.step) {
          const i64 width = panels.width(first);
          kernels.gather_rows({grad.data + group * result.outputs + first, grad.columns, targets,
                               pairs, std::min(width, result.outputs - first), panel, width});
          kernels.outer_product({inputs, inputs_stride, result.inputs, panel, pairs,
                                 static_cast<int>(width / kernels.lanes),
                                 sums + group * result.inputs * panels.padded + first,
                                 panels.padded});
        }
      }
    };

    const i64 slab = task / runs, first_tap = task % runs * run_taps;
    const i64 taps = std::min(run_taps, result.taps - first_tap);
    const i64 top = slab * slab_rows, bottom = std::min(top + slab_rows, grad.rows);
    T* const sums = &all_sums[(slab * result.taps + first_tap) * tap_size];
    std::fill_n(sums, taps * tap_size, T{0});
    std::vector<i64> cursors(taps, top);
    for (i64 front = top; front < bottom;) {
      front = std::min(front + kStrideRows, bottom);
      for (i64 tap = 0; tap < taps; ++tap) {
        for (i64& cursor = cursors[tap]; cursor < front;) {
          i64 pairs = 0;
          while (pairs < chunk && cursor < bottom) {
            const i64 end = std::min(cursor + kScanRows, bottom);
            pairs = compact(table[first_tap + tap], cursor, end, input.rows, sources, targets, pairs);
            cursor = end;
          }
          if (pairs) add_chunk(pairs, sums + tap * tap_size);
        }
      }
    }
  });

  const i64 grain = divide_up(16 << 10, slabs * result.taps * panels.padded);
  parallel_for(result.groups * result.inputs, grain, threads, [&, result](i64 begin, i64 end, int) {
    for (i64 channel = begin; channel < end; ++channel) {
      T* const sums = &all_sums[channel * panels.padded];
      for (i64 tap = 0; tap < result.taps; ++tap) {
        for (i64 slab = 1; slab < slabs; ++slab) {
          const T* part = sums + (slab * result.taps + tap) * tap_size;
          for (i64 at = 0; at < result.outputs; ++at) sums[tap * tap_size + at] += part[at];
        }
      }
      for (i64 at = 0; at < result.outputs; ++at) {
        T* to = result.at(channel / result.inputs, at, channel % result.inputs);
        for (i64 tap = 0; tap < result.taps; ++tap) {
          to[tap * result.tap_stride] = sums[tap * tap_size + at];
        }
      }
    }
  });
}

template void weight_gradient(Matrix<const float>, Matrix<const float>, Matrix<const i32>,
                              Weight<float>, const Kernels<float>&, int);
template void weight_gradient(Matrix<const double>, Matrix<const double>, Matrix<const i32>,
                              Weight<double>, const Kernels<double>&, int);

}  // namespace sparseconv
