// A task owns a tile of the output, some rows by some panels, whose sums stay in the L2 cache. For
// each tap it compacts the tile's pairs and multiplies input rows, read in place, by packed
// weights. No zero is multiplied and no two threads write to one place.
#include <numeric>
#include <utility>

#include "convolution.h"
#include "tiling.h"

namespace sparseconv {
namespace {

constexpr i64 kMaxDepth = 256;         // input channels summed in registers at a time
constexpr i64 kTileBytes = 384 << 10;  // a tile's sums and the inputs they read: in an L2 cache
constexpr i64 kMaxTileChannels = 96, kMaxTileRows = 1024;
constexpr i64 kFullTileRows = 512;  // With fewer, a wide layer waits for its weights.
constexpr i64 kMinTileRows = 32;
constexpr i64 kPackedInputs = 16;            // packed at a time: a cache line of them
constexpr i64 kCachedWeightBytes = 1 << 20;  // Up to this, fetching ahead costs more than it saves.

// One panel of one group's output channels.
struct Strip {
  i64 first_input, first_output;  // counted over all groups
  i64 outputs;
  i64 width;   // `outputs`, rounded up to whole vectors
  i64 offset;  // of its packed weights, within one tap's
};

template <class T>
i64 packed_tap_size(Weight<const T> weight, Panels panels) {
  return odd_lines<T>(weight.groups * weight.inputs * panels.padded);
}

// A packed weight is [taps][strips][inputs][strip width].
template <class T>
struct Packing {
  std::vector<Strip> strips;
  i64 tap_stride;

  Packing(Weight<const T> weight, Panels panels) : tap_stride(packed_tap_size(weight, panels)) {
    for (i64 group = 0; group < weight.groups; ++group) {
      for (i64 first = 0; first < panels.padded; first += panels.step) {
        strips.push_back({group * weight.inputs, group * weight.outputs + first,
                          std::min(panels.step, weight.outputs - first), panels.width(first),
                          (group * panels.padded + first) * weight.inputs});
      }
    }
  }
};

}  // namespace

template <class T>
i64 packed_size(Weight<const T> weight, const Kernels<T>& kernels) {
  return weight.taps * packed_tap_size(weight, Panels(weight.outputs, kernels));
}

template <class T>
void pack(Weight<const T> weight, T* packed, const Kernels<T>& kernels, int threads) {
  const Panels panels(weight.outputs, kernels);
  const Packing<T> packing(weight, panels);
  const i64 stride = packing.tap_stride, blocks = divide_up(weight.inputs, kPackedInputs);
  const i64 grain = divide_up(32 << 10, weight.taps * panels.step * kPackedInputs);
  parallel_for(packing.strips.size() * blocks, grain, threads, [&](i64 begin, i64 end, int) {
    for (i64 index = begin; index < end; ++index) {
      const Strip& strip = packing.strips[index / blocks];
      const i64 first = index % blocks * kPackedInputs;
      const i64 inputs = std::min(kPackedInputs, weight.inputs - first);
      const T* from =
          weight.at(strip.first_input / weight.inputs, strip.first_output % weight.outputs, first);
      T* to = packed + strip.offset + first * strip.width;
      for (i64 tap = 0; tap < weight.taps && strip.outputs < strip.width; ++tap) {
        std::fill_n(to + tap * stride, inputs * strip.width, T{0});
      }
      // Either way the weight is read along its innermost axis.
      const bool by_taps = weight.tap_stride == 1 && weight.taps > 1;
      for (i64 input = 0; by_taps && input < inputs; ++input) {
        transpose(from + input * weight.input_stride, weight.output_stride, 1, strip.outputs,
                  weight.taps, to + input * strip.width, stride);
      }
      for (i64 tap = 0; !by_taps && tap < weight.taps; ++tap) {
        transpose(from + tap * weight.tap_stride, weight.output_stride, weight.input_stride,
                  strip.outputs, inputs, to + tap * stride, strip.width);
      }
    }
  });
}

template <class T>
void gather_multiply(Matrix<const T> input, Weight<const T> weight, const T* packed, bool mirrored,
                     Epilogue<T> epilogue, Table table, Matrix<T> output, const Kernels<T>& kernels,
                     int threads) {
  if (output.rows == 0) return;
  const Buffer<T> fresh(packed ? 0 : packed_size(weight, kernels));
  if (!packed) pack(weight, fresh.data(), kernels, threads), packed = fresh.data();
  const Panels panels(weight.outputs, kernels);
  const Packing<T> packing(weight, panels);
  const auto panel = [&](i64 tap, const Strip& strip) {
    return packed + (mirrored ? weight.taps - 1 - tap : tap) * packing.tap_stride + strip.offset;
  };
  const i64 strips = packing.strips.size();

  const i64 depth_step = even_part(weight.inputs, kMaxDepth);
  const i64 tile_strips = even_part(strips, kMaxTileChannels / panels.step);
  const i64 across = divide_up(strips, tile_strips);
  const i64 sums_stride = tile_strips * panels.step;
  const i64 fitting = std::clamp<i64>(kTileBytes / sizeof(T) / (sums_stride + weight.inputs),
                                      kFullTileRows, kMaxTileRows);
  // The same number of tiles for each thread, unless that leaves them very short.
  const i64 even = round_up(divide_up(output.rows, fitting), divide_up(threads, across));
  const i64 tile_rows = std::max(divide_up(output.rows, even), kMinTileRows);

  const i64 sums_size = odd_lines<T>(tile_rows * sums_stride);
  const Buffer<T> all_sums(threads * sums_size);
  std::vector<char> zeroed(threads);  // Once is enough: storing a tile leaves its sums at zero.

  const auto compute_tile = [&](i64 tile, i64, int worker) {
    T* const sums = &all_sums[worker * sums_size];
    if (!std::exchange(zeroed[worker], true)) std::fill_n(sums, sums_size, T{0});
    const i64 top = tile / across * tile_rows, rows = std::min(tile_rows, output.rows - top);
    const i64 left = tile % across * tile_strips, count = std::min(tile_strips, strips - left);
    const Strip* const strip = &packing.strips[left];
    const Strip& last = strip[count - 1];
    const i64 tile_weights = last.offset + last.width * weight.inputs - strip->offset;
    // Small weights stay in a core's cache, but only once its first tiles have brought them there.
    const bool weights_are_far =
        tile_weights * weight.taps * sizeof(T) > kCachedWeightBytes || tile < threads * across;

    Pairs now(rows), next(rows);
    Lookahead lookahead;
    const auto multiply = [&] {
      for (i64 s = 0; s < count && now.count; ++s) {
        for (i64 done = 0; done < weight.inputs; done += depth_step) {
          kernels.pair_product(
              {input.data + strip[s].first_input + done, input.columns, now.sources.data(),
               now.targets.data(), now.count, panel(now.tap, strip[s]) + done * strip[s].width,
               std::min(depth_step, weight.inputs - done), strip[s].width, sums + s * panels.step,
               sums_stride},
              lookahead);
        }
      }
    };

    // While one tap is multiplied, what the next needs is fetched.
    for (i64 tap = 0; tap < weight.taps; ++tap) {
      next.tap = tap, next.count = 0;
      next.append(kernels.compact, table[tap] + top, 0, rows, input.rows);
      if (next.count == 0) continue;
      lookahead.clear();
      if (tap + 1 < weight.taps) lookahead.add(table[tap + 1] + top, rows);
      if (weights_are_far) lookahead.add(panel(tap, *strip), tile_weights);
      multiply();
      std::swap(now, next);
    }
    multiply();

    std::iota(now.targets.begin(), now.targets.begin() + rows, top);
    const i32* const places = table.order ? table.order + top : now.targets.data();
    for (i64 s = 0; s < count; ++s) {
      const i64 channel = strip[s].first_output;
      const Epilogue<T> own{offset(epilogue.bias, channel), offset(epilogue.residual, channel),
                            epilogue.slope, offset(epilogue.scale, channel)};
      kernels.store_rows({sums + s * panels.step, sums_stride, places, rows, strip[s].outputs, own,
                          output.data + channel, output.columns});
    }
  };
  parallel_for(divide_up(output.rows, tile_rows) * across, 1, threads, compute_tile);
}

#define SC_INSTANTIATE(T)                                                                      \
  template i64 packed_size(Weight<const T>, const Kernels<T>&);                                \
  template void pack(Weight<const T>, T*, const Kernels<T>&, int);                             \
  template void gather_multiply(Matrix<const T>, Weight<const T>, const T*, bool, Epilogue<T>, \
                                Table, Matrix<T>, const Kernels<T>&, int);
SC_INSTANTIATE(float)
SC_INSTANTIATE(double)

}  // namespace sparseconv
