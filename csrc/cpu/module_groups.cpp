// The Python module's functions over rows that share an index: see module.cpp.
#include "arguments.h"
#include "attention.h"
#include "group_norm.h"

namespace sparseconv {
namespace {

using GroupNormArgument =
    std::tuple<Array, i64, i64, Array, Array, double>;  // Python's `GroupNorm`

Matrix<const float> qkv_view(const Array& array, i64 heads) {
  const auto qkv = matrix<const float>("qkv", array);
  require(heads > 0 && heads <= qkv.columns && qkv.columns % (3 * heads) == 0, "qkv",
          "does not have queries, keys and values for so many heads");
  return qkv;
}

template <class T>
GroupNorm<T> group_norm_view(const GroupNormArgument& norm, i64 rows, i64 channels) {
  const auto& [samples, count, groups, weight, bias, eps] = norm;
  require(count >= 0 && count <= kMaxRows, "batch_size", "is not from 0 to 2^31 - 1");
  require(groups > 0 && groups <= channels && channels % groups == 0, "groups",
          "do not divide the channels");
  return {elements<const i64>("samples", samples, {rows}),
          count,
          groups,
          elements<const T>("weight", weight, {channels}),
          elements<const T>("bias", bias, {channels}),
          eps};
}

}  // namespace

void bind_groups(nb::module_& module) {
  define(module, "attention",
         [](Array features, Array groups, i64 heads, Result output, Result softmax,
            const std::string& simd, int threads) {
           const Unlocked unlocked;
           const auto qkv = qkv_view(features, heads);
           attention(qkv, elements<const i64>("groups", groups, {qkv.rows}), heads,
                     elements<float>("output", output, {qkv.rows, qkv.columns / 3}),
                     elements<float>("softmax", softmax, {qkv.rows, heads, 2}), simd_named(simd),
                     threads);
         });

  define(module, "attention_gradient",
         [](Array features, Array groups, i64 heads, Array output, Array softmax, Array grad,
            Result grad_qkv, const std::string& simd, int threads) {
           const Unlocked unlocked;
           const auto qkv = qkv_view(features, heads);
           attention_gradient(qkv, elements<const i64>("groups", groups, {qkv.rows}), heads,
                              elements<const float>("output", output, {qkv.rows, qkv.columns / 3}),
                              elements<const float>("softmax", softmax, {qkv.rows, heads, 2}),
                              elements<const float>("grad", grad, {qkv.rows, qkv.columns / 3}),
                              elements<float>("grad_qkv", grad_qkv, {qkv.rows, qkv.columns}),
                              simd_named(simd), threads);
         });

  define(module, "group_norm",
         [](Array features, const GroupNormArgument& argument, Result output, Result statistics,
            const std::string& simd, int threads) {
           const Unlocked unlocked;
           with_stored(features, [&](auto zero) {
             using S = decltype(zero);
             using T = Sum<S>;
             const auto input = matrix<const S>("features", features);
             const auto norm = group_norm_view<T>(argument, input.rows, input.columns);
             group_norm(input, norm, elements<S>("output", output, {input.rows, input.columns}),
                        elements<T>("statistics", statistics, {norm.count, norm.groups, 2}),
                        simd_named(simd).on(zero), threads);
           });
         });

  define(module, "group_norm_gradient",
         [](Array features, const GroupNormArgument& argument, Array statistics, Array grad,
            Result grad_features, Result grad_weight, Result grad_bias, const std::string& simd,
            int threads) {
           const Unlocked unlocked;
           with_stored(features, [&](auto zero) {
             using S = decltype(zero);
             using T = Sum<S>;
             const auto input = matrix<const S>("features", features);
             const auto norm = group_norm_view<T>(argument, input.rows, input.columns);
             group_norm_gradient(
                 input, norm,
                 elements<const T>("statistics", statistics, {norm.count, norm.groups, 2}),
                 elements<const S>("grad", grad, {input.rows, input.columns}),
                 elements<S>("grad_features", grad_features, {input.rows, input.columns}),
                 elements<T>("grad_weight", grad_weight, {input.columns}),
                 elements<T>("grad_bias", grad_bias, {input.columns}), simd_named(simd).on(zero),
                 threads);
           });
         });
}

}  // namespace sparseconv
