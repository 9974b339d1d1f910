// A task owns a slab of the rows and a run of the taps, and sums into memory of its own. It gathers
// a chunk of one tap's pairs into two small dense matrices and multiplies them. Its taps advance
// through the slab together, so the rows that they share are still in cache. The slabs' sums are
// added in a fixed order.
#include <utility>

#include "convolution.h"
#include "tiling.h"

namespace sparseconv {
namespace {

constexpr i64 kChunkBytes = 16 << 10;  // one panel of a chunk: half of a small L1 cache
constexpr i64 kMaxChunk = 128;
constexpr i64 kSumsBytes = 256 << 10;  // the sums of one task: well within an L2 cache
constexpr i64 kMinSlabRows = 512;      // the least that pays for a slab's own sums
constexpr i64 kTasksPerThread = 3;
constexpr i64 kLeadRows = 256;  // how far one tap may run ahead of the others
constexpr i64 kScanRows = 32;   // table entries compacted between checks for a full chunk

// Queues rows of a matrix for the cache, except those that it has queued lately.
template <class T>
class RowFetcher {
 public:
  explicit RowFetcher(Matrix<const T> matrix) : matrix_(matrix), recent_(kRemembered, kNoRow) {}

  void add(const i32* rows, i64 count, Lookahead& lookahead) {
    if (matrix_.columns * sizeof(T) < 4 * kCacheLine) return;  // Too little work to hide behind.
    i32 fresh[kMaxChunk + kScanRows];
    i64 found = 0;
    for (i64 index = 0; index < count; ++index) {
      const i32 row = fresh[found] = rows[index];
      found += std::exchange(recent_[row & (kRemembered - 1)], row) != row;
    }
    for (i64 index = 0; index < found; ++index)
      lookahead.add(matrix_[fresh[index]], matrix_.columns);
  }

 private:
  static constexpr i64 kRemembered = 1024;
  Matrix<const T> matrix_;
  std::vector<i32> recent_;
};

// Adds up `sums`, [slabs][taps][tap_size] with [groups][inputs][padded] in each, into `result`.
template <class S, class T>
void add_slabs(T* sums, i64 slabs, i64 tap_size, i64 padded, Weight<T> result,
               const Kernels<S>& kernels, int threads) {
  constexpr i64 kInputs = 16, kOutputs = 16;  // A block that is read and written in whole lines.
  const i64 blocks = divide_up(result.inputs, kInputs);
  parallel_for(result.groups * blocks, 1, threads, [&](i64 task, i64, int) {
    const i64 group = task / blocks, input = task % blocks * kInputs;
    const i64 inputs = std::min(kInputs, result.inputs - input);
    T* const block = sums + (group * result.inputs + input) * padded;
    for (i64 tap = 0; tap < result.taps; ++tap) {
      T* const total = block + tap * tap_size;
      for (i64 slab = 1; slab < slabs; ++slab) {
        const T* part = total + slab * result.taps * tap_size;
        for (i64 at = 0; at < inputs * padded; ++at) total[at] += part[at];
      }
      if (result.tap_stride == 1) continue;
      T* const to = result.at(group, 0, input) + tap * result.tap_stride;
      if (result.output_stride == 1) {
        kernels.transpose(total, 1, padded, result.outputs, inputs, to, result.input_stride);
      } else {
        kernels.transpose(total, padded, 1, inputs, result.outputs, to, result.output_stride);
      }
    }
    for (i64 first = 0; result.tap_stride == 1 && first < result.outputs; first += kOutputs) {
      for (i64 at = 0; at < inputs; ++at) {
        kernels.transpose(block + at * padded + first, tap_size, 1, result.taps,
                          std::min(kOutputs, result.outputs - first),
                          result.at(group, first, input + at), result.output_stride);
      }
    }
  });
}

}  // namespace

template <class S, class T>
void weight_gradient(Matrix<const S> input, Matrix<const S> grad, Table table, Weight<T> result,
                     const Kernels<S>& kernels, int threads) {
  const Panels panels(result.outputs, kernels);
  const i64 group_size = result.inputs * panels.padded;
  const i64 tap_size = odd_lines<T>(result.groups * group_size);
  const i64 run_taps = even_part(result.taps, kSumsBytes / sizeof(T) / tap_size);
  const i64 runs = divide_up(result.taps, run_taps);
  const i64 slabs =
      std::clamp<i64>(grad.rows / kMinSlabRows, 1, divide_up(kTasksPerThread * threads, runs));
  const i64 slab_rows = divide_up(grad.rows, slabs);
  const Buffer<T> all_sums(slabs * result.taps * tap_size);

  const i64 chunk = std::min<i64>(
      kChunkBytes / sizeof(T) / panels.step * word_channels(kernels.format), kMaxChunk);
  const i64 room = chunk + kScanRows;
  const i64 inputs_stride = odd_lines<T>(result.inputs);
  const i64 dense_size = odd_lines<T>(room * (inputs_stride + panels.step));
  const Buffer<T> all_dense(threads * dense_size);

  parallel_for(slabs * runs, 1, threads, [&](i64 task, i64, int worker) {
    const i64 slab = task / runs, first_tap = task % runs * run_taps;
    const i64 taps = std::min(run_taps, result.taps - first_tap);
    const i64 top = slab * slab_rows, bottom = std::min(top + slab_rows, grad.rows);
    T* const sums = &all_sums[(slab * result.taps + first_tap) * tap_size];
    std::fill_n(sums, taps * tap_size, T{0});

    T* const inputs = &all_dense[worker * dense_size];
    T* const panel = inputs + room * inputs_stride;
    Pairs now(room), next(room);
    RowFetcher<S> input_fetcher(input), grad_fetcher(grad);
    Lookahead lookahead;
    // Multiplies one chunk while the next one's rows are fetched.
    const auto advance = [&] {
      for (i64 pair = 0; table.order && pair < next.count; ++pair) {
        next.targets[pair] = table.order[next.targets[pair]];
      }
      lookahead.clear();
      input_fetcher.add(next.sources.data(), next.count, lookahead);
      grad_fetcher.add(next.targets.data(), next.count, lookahead);
      for (i64 group = 0; group < result.groups && now.count; ++group) {
        kernels.gather_rows({input, now.sources.data(), now.count, group * result.inputs,
                             result.inputs, inputs, inputs_stride});
        for (i64 first = 0; first < panels.padded; first += panels.step) {
          const i64 width = panels.width(first);
          kernels.gather_rows({grad, now.targets.data(), now.count, group * result.outputs + first,
                               width, panel, width});
          kernels.outer_product(
              {inputs, inputs_stride, result.inputs, panel, depth_of(now.count, kernels.format),
               width, sums + now.tap * tap_size + group * group_size + first, panels.padded},
              lookahead);
        }
      }
      std::swap(now, next);
      next.count = 0;
    };

    std::vector<i64> cursors(taps, top);
    for (i64 front = top; front < bottom;) {
      front = std::min(front + kLeadRows, bottom);
      for (i64 tap = 0; tap < taps; ++tap) {
        for (i64& cursor = cursors[tap]; cursor < front; advance()) {
          next.tap = tap;
          for (; next.count < chunk && cursor < bottom; cursor += kScanRows) {
            next.append(kernels.compact, table[first_tap + tap], cursor,
                        std::min(cursor + kScanRows, bottom), input.rows);
          }
        }
      }
    }
    advance();
  });

  add_slabs(all_sums.data(), slabs, tap_size, panels.padded, result, kernels, threads);
}

template void weight_gradient(Matrix<const float>, Matrix<const float>, Table, Weight<float>,
                              const Kernels<float>&, int);
template void weight_gradient(Matrix<const double>, Matrix<const double>, Table, Weight<double>,
                              const Kernels<double>&, int);
template void weight_gradient(Matrix<const BFloat16>, Matrix<const BFloat16>, Table, Weight<float>,
                              const Kernels<BFloat16>&, int);

}  // namespace sparseconv
