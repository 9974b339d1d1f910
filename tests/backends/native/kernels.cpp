// The CPU kernels against plain loops, with no Python, so that it can be built for any processor.
// With -DWIDE it runs AVX-512's tile shapes on whatever instructions the compiler may use.
#include <cmath>
#include <cstdio>
#include <random>

#include "../../../csrc/cpu/convolution.h"
#include "../../../csrc/cpu/norm.h"
#include "../../../csrc/cpu/sites.h"

#ifdef WIDE
#include "../../../csrc/cpu/simd_kernels.h"
#endif

using namespace sparseconv;

namespace {

constexpr int kThreads = 3;
std::minstd_rand generator;
int cases = 0, failures = 0;

std::vector<float> noise(i64 size) {
  std::vector<float> values(size);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

void compare(const char* what, const std::vector<float>& ours, const std::vector<double>& exact) {
  bool close = true;
  for (std::size_t at = 0; at < ours.size(); ++at) close &= std::abs(ours[at] - exact[at]) < 1e-3;
  ++cases, failures += !close;
  if (!close) std::printf("%s is wrong in case %d\n", what, cases);
}

void check_convolution(const Kernels<float>& kernels, i64 rows, i64 inputs, i64 outputs) {
  constexpr i64 kTaps = 3;
  std::vector<i32> entries(kTaps * rows);
  for (i32& entry : entries) entry = generator() % 2 ? generator() % rows : kNoRow;
  const auto x = noise(rows * inputs), grad = noise(rows * outputs), bias = noise(outputs);
  const auto w = noise(outputs * inputs * kTaps);
  std::vector<double> y(grad.begin(), grad.end()), dw(w.size());
  for (i64 row = 0; row < rows; ++row) {
    for (i64 o = 0; o < outputs; ++o) {
      double& sum = y[row * outputs + o] += bias[o];
      for (i64 at = 0; at < inputs * kTaps; ++at) {
        const i32 source = entries[at % kTaps * rows + row];
        const double value = source == kNoRow ? 0 : x[source * inputs + at / kTaps];
        sum += w[o * inputs * kTaps + at] * value;
        dw[o * inputs * kTaps + at] += grad[row * outputs + o] * value;
      }
      sum = sum < 0 ? sum / 4 : sum;
    }
  }
  const Table table{{entries.data(), kTaps, rows}, nullptr};
  const Matrix<const float> input{x.data(), rows, inputs};
  std::vector<float> output(y.size(), NAN), result(w.size(), NAN);
  gather_multiply<float>(input, {w.data(), 1, outputs, inputs, kTaps, 0, inputs * kTaps, kTaps, 1},
                         nullptr, false, {bias.data(), grad.data(), 0.25f}, table,
                         {output.data(), rows, outputs}, kernels, kThreads);
  compare("gather_multiply", output, y);
  weight_gradient<float>(input, {grad.data(), rows, outputs}, table,
                         {result.data(), 1, outputs, inputs, kTaps, 0, inputs * kTaps, kTaps, 1},
                         kernels, kThreads);
  compare("weight_gradient", result, dw);
}

void check_norm(const Kernels<float>& kernels, i64 rows, i64 channels) {
  const auto x = noise(rows * channels), weight = noise(channels), bias = noise(channels);
  std::vector<double> exact(x.size());
  for (i64 c = 0; c < channels; ++c) {
    double mean = 0, variance = 0;
    for (i64 row = 0; row < rows; ++row) mean += x[row * channels + c] / double(rows);
    for (i64 row = 0; row < rows; ++row)
      variance += std::pow(x[row * channels + c] - mean, 2) / rows;
    for (i64 at = c; at < rows * channels; at += channels) {
      exact[at] = std::max((x[at] - mean) / std::sqrt(variance + 0.1) * weight[c] + bias[c], 0.0);
    }
  }
  std::vector<float> mean(channels), variance(channels), output(x.size(), NAN);
  moments<float>({x.data(), rows, channels}, mean.data(), variance.data(), kernels, kThreads);
  normalize<float>({x.data(), rows, channels},
                   {mean.data(), variance.data(), weight.data(), bias.data(), 0.1, true}, nullptr,
                   output.data(), kernels, kThreads);
  compare("normalize", output, exact);
}

// Sites on a line, each of which has the next for a neighbour.
void check_sites(i32 rows) {
  std::vector<i32> coords, table(rows);
  for (i32 row = 0; row < rows; ++row) coords.insert(coords.end(), {0, row - 9, -row});
  std::vector<i64> words(3 * rows + 1);
  const i32 stride[] = {1, 1}, offset[] = {1, -1};
  const Coords sites{coords.data(), rows, 3};
  hash_grid(sites, words.data(), kThreads);
  neighbours(sites, words.data(), sites, stride, {offset, 1, 2}, {table.data(), 1, rows}, kThreads);
  std::vector<double> next(rows, kNoRow);
  for (i32 row = 0; row + 1 < rows; ++row) next[row] = row + 1;
  compare("neighbours", {table.begin(), table.end()}, next);
}

}  // namespace

int main() {
#ifdef WIDE
  const Kernels<float> kernels = Simd<float, 64, 32>::kernels(compact_one_by_one);
#else
  const Kernels<float> kernels = kBaseline.float32;
#endif
  for (const i64 outputs : {1, 7, 16, 24, 33, 48, 64, 70, 130}) {
    for (i64 rows = 1; rows < 20; ++rows) check_convolution(kernels, rows, rows, outputs);
    check_convolution(kernels, 1100, 9, outputs), check_convolution(kernels, 30, 270, outputs);
    check_norm(kernels, 700, outputs);
  }
  check_sites(20'000);
  std::printf("%d lanes by %d vectors: %d of %d cases pass\n", kernels.lanes, kernels.max_vectors,
              cases - failures, cases);
  return failures > 0;
}
