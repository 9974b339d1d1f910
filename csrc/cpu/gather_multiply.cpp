// A task owns a tile of the output, some rows by some panels, whose sums stay in the L2 cache. For
// each tap it compacts the tile's pairs and multiplies input rows, read in place, by packed
// weights. No zero is multiplied and no two threads write to one place.
#include <cstdlib>
#include "convolution.h"

namespace sparseconv {
namespace {
i64 knob(const char* n, i64 d) { const char* v = getenv(n); return v ? atol(v) : d; }

#define kPanelBytes knob("PANEL", 16 << 10)  // the part of a panel in use: half of a small L1 cache
#define kTileBytes knob("TILE", 384 << 10)  // a tile's sums and the inputs they read: in an L2 cache
#define kMaxTileRows knob("ROWS", 1024)
#define kMaxTileChannels knob("CH", 128)

// The weights as [taps][groups][panels][inputs][panel width], the order in which they are read.
template <class T>
class PackedWeight {
 public:
  PackedWeight(Weight<const T> weight, Panels panels, int threads)
      : inputs_(weight.inputs),
        group_stride_(weight.inputs * panels.padded),
        tap_stride_(odd_lines<T>(weight.groups * group_stride_)),
        data_(weight.taps * tap_stride_) {
    const i64 grain = divide_up(16 << 10, weight.taps * panels.step);
    const i64 size = weight.groups * panels.count() * weight.inputs;
    parallel_for(size, grain, threads, [&, weight](i64 begin, i64 end, int) {
      for (i64 index = begin; index < end; ++index) {
        const i64 input = index % weight.inputs, panel = index / weight.inputs;
        const i64 group = panel / panels.count(), first = panel % panels.count() * panels.step;
        const i64 width = panels.width(first), used = std::min(width, weight.outputs - first);
        for (i64 tap = 0; tap < weight.taps; ++tap) {
          const T* from = weight.at(group, first, input) + tap * weight.tap_stride;
          T* to = this->panel(tap, group, first) + input * width;
          for (i64 lane = 0; lane < used; ++lane) to[lane] = from[lane * weight.output_stride];
          std::fill(to + used, to + width, T{0});
        }
      }
    });
  }

  T* panel(i64 tap, i64 group, i64 first_output) const {
    return &data_[tap * tap_stride_ + group * group_stride_ + first_output * inputs_];
  }

 private:
  i64 inputs_, group_stride_, tap_stride_;
  Buffer<T> data_;
};

// Where one panel of a tile lies.
struct Strip {
  i64 group, first, width;  // `first` counts within the group
};

}  // namespace

template <class T>
void gather_multiply(Matrix<const T> input, Weight<const T> weight, const T* bias,
                     Matrix<const i32> table, Matrix<T> output, const Kernels<T>& kernels,
                     int threads) {
  if (output.rows == 0) return;
  const Panels panels(weight.outputs, kernels);
  const PackedWeight<T> packed(weight, panels, threads);
  std::vector<Strip> strips;
  for (i64 group = 0; group < weight.groups; ++group) {
    for (i64 first = 0; first < panels.padded; first += panels.step) {
      strips.push_back({group, first, panels.width(first)});
    }
  }

  const i64 depth_step = even_part(weight.inputs, kPanelBytes / sizeof(T) / panels.step);
  const i64 tile_strips = even_part(strips.size(), kMaxTileChannels / panels.step);
  const i64 across = divide_up(strips.size(), tile_strips);
  const i64 sums_stride = tile_strips * panels.step;
  const i64 fitting = kTileBytes / sizeof(T) / (sums_stride + weight.inputs);
  // Enough tiles to keep every thread busy to the end, unless that leaves them very short.
  const i64 wanted = round_up(divide_up(output.rows, std::clamp<i64>(fitting, 64, kMaxTileRows)),
                              divide_up(threads, across));
  const i64 tile_rows = std::max<i64>(divide_up(output.rows, wanted), 32);
  const i64 down = divide_up(output.rows, tile_rows);

  const i64 sums_size = odd_lines<T>(tile_rows * sums_stride);
  const i64 list_size = odd_lines<i32>(tile_rows);
  const Buffer<T> all_sums(threads * sums_size);
  const Buffer<i32> all_lists(threads * 2 * list_size);
  const bool ahead = knob("AHEAD", 1);

  parallel_for(down * across, 1, threads, [&](i64 task, i64, int worker) {
    T* const sums = &all_sums[worker * sums_size];
    i32* const sources = &all_lists[worker * 2 * list_size];
    i32* const targets = sources + list_size;
    const i64 top = task / across * tile_rows, rows = std::min(tile_rows, output.rows - top);
    const Strip* const strip = &strips[task % across * tile_strips];
    const i64 count = std::min<i64>(tile_strips, strips.data() + strips.size() - strip);
    std::fill_n(sums, rows * sums_stride, T{0});

    for (i64 tap = 0; tap < weight.taps; ++tap) {
      const i64 pairs = compact(table[tap] + top, 0, rows, input.rows, sources, targets, 0);
      if (pairs == 0) continue;
      for (i64 s = 0; s < count; ++s) {
        const auto [group, first, width] = strip[s];
        for (i64 done = 0; done < weight.inputs; done += depth_step) {
          const i64 depth = std::min(depth_step, weight.inputs - done);
          const T* panel = packed.panel(tap, group, first) + done * width;
          const bool last = s + 1 == count && done + depth == weight.inputs;
          const T* next = last ? packed.panel((tap + 1) % weight.taps, strip->group, strip->first)
                               : panel + depth * width;
          kernels.pair_product({input.data + group * weight.inputs + done, input.columns, sources,
                                targets, pairs, panel, depth,
                                static_cast<int>(width / kernels.lanes), sums + s * panels.step,
                                sums_stride,
                                {reinterpret_cast<const char*>(next),
                                 ahead * depth * width * i64{sizeof(T)} / kCacheLine}});
        }
      }
    }

    for (i64 row = 0; row < rows; ++row) {
      for (i64 s = 0; s < count; ++s) {
        const i64 channel = strip[s].group * weight.outputs + strip[s].first;
        const i64 used = std::min(strip[s].width, weight.outputs - strip[s].first);
        const T* from = sums + row * sums_stride + s * panels.step;
        T* to = output[top + row] + channel;
        for (i64 at = 0; at < used; ++at) to[at] = bias ? from[at] + bias[channel + at] : from[at];
      }
    }
  });
}

template void gather_multiply(Matrix<const float>, Weight<const float>, const float*,
                              Matrix<const i32>, Matrix<float>, const Kernels<float>&, int);
template void gather_multiply(Matrix<const double>, Weight<const double>, const double*,
                              Matrix<const i32>, Matrix<double>, const Kernels<double>&, int);

}  // namespace sparseconv
