// The Python module's products of rows and weights: see module.cpp.
#include "arguments.h"
#include "channelwise.h"
#include "local.h"

namespace sparseconv {

void bind_products(nb::module_& module) {
  using Name = const std::string&;

  define(module, "instruction", [](Name arithmetic, Name simd, int) -> std::string {
    const SimdLevel& level = simd_named(simd);
    if (arithmetic == "as bfloat16" && !level.as_bfloat16) return "";
    if (arithmetic == "as int8" && !level.as_int8) return "";
    return with_arithmetic(arithmetic, simd,
                           [](auto, const auto& kernels) { return kernels.instruction; });
  });

  define(module, "row_words", [](i64 groups, i64 channels, Name arithmetic, Name simd, int) {
    return with_arithmetic(arithmetic, simd, [&](auto, const auto& kernels) {
      return checked_words(groups, channels, kernels.format);
    });
  });

  define(module, "encode",
         [](Array features, Optional joined, i64 groups, Optional gains, Result words,
            Name arithmetic, Name simd, int threads) {
           const Unlocked unlocked;
           with_arithmetic(arithmetic, simd, [&](auto zero, const auto& kernels) {
             using S = decltype(zero);
             const auto input = matrix<const S>("features", features);
             const auto more = joined.index()
                                   ? matrix<const S>("joined", std::get<Array>(joined), input.rows)
                                   : Matrix<const S>{};
             const i64 channels = input.columns + more.columns;
             encode(
                 input, more, groups,
                 words_target<Sum<S>>(words, gains, input.rows, groups, channels, kernels.format),
                 kernels, threads);
           });
         });

  define(module, "packed_size", [](Array weight, Name arithmetic, Name simd, int) {
    return with_arithmetic(arithmetic, simd, [&](auto zero, const auto& kernels) {
      return packed_size(weight_view<const Sum<decltype(zero)>>(weight), kernels);
    });
  });

  define(module, "pack", [](Array weight, Result packed, Name arithmetic, Name simd, int threads) {
    const Unlocked unlocked;
    with_arithmetic(arithmetic, simd, [&](auto zero, const auto& kernels) {
      using T = Sum<decltype(zero)>;
      const auto filters = weight_view<const T>(weight);
      pack(filters, elements<T>("packed", packed, {packed_size(filters, kernels)}), kernels,
           threads);
    });
  });

  define(module, "gather_multiply",
         [](Array words, Array weight, Optional packed, Optional weight_scales, Optional bias,
            Optional mean, Optional variance, Optional norm_weight, Optional norm_bias, double eps,
            Optional residual, double slope, Array table, Optional order, bool mirrored,
            OptionalResult output, OptionalResult output_words, Optional output_gains,
            Name arithmetic, Name simd, int threads) {
           const Unlocked unlocked;
           with_arithmetic(arithmetic, simd, [&](auto zero, const auto& kernels) {
             using S = decltype(zero);
             using T = Sum<S>;
             const auto filters = weight_view<const T>(weight);
             const i64 outputs = filters.groups * filters.outputs;
             const auto rules = table_view(table, order, filters.taps);
             const i64 width = checked_words(filters.groups, filters.inputs, kernels.format);
             const auto input = words_view<const T>("features", words, kAny, width, kernels.format);
             Output<S> result{
                 {optional<S>("output", output, {rules.columns, outputs}), rules.columns, outputs},
                 {}};
             require(output.index() || output_words.index(), "output", "is missing");
             if (output_words.index()) {
               require(filters.groups == 1 && std::is_same_v<S, T>, "words",
                       "can be made only of one group of floats");
               result.words = words_target<T>(std::get<Result>(output_words), output_gains,
                                              result.rows, 1, outputs, kernels.format);
             }
             Epilogue<S> epilogue{optional<const T>("bias", bias, {outputs}),
                                  optional<const S>("residual", residual, {rules.columns, outputs}),
                                  static_cast<T>(slope),
                                  optional<const T>("weight_scales", weight_scales, {outputs})};
             ScaleAndShift<T> folded;
             if (mean.index()) {
               const auto vectors = all_given({&mean, &variance, &norm_weight, &norm_bias});
               folded = fold(norm_view<T>(vectors, outputs, eps, false), epilogue.scale,
                             epilogue.bias, outputs);
               epilogue.scale = folded.scale.data(), epilogue.bias = folded.shift.data();
             }
             if constexpr (std::is_same_v<S, T>) {
               const bool only_bias = !epilogue.scale && !epilogue.residual && slope == 1;
               const bool is_plain =
                   kernels.format == Format::kExact && !result.words.data && !rules.order;
               if (filters.is_depthwise() && is_plain && only_bias) {
                 return depthwise_multiply<T>(input, filters, mirrored, epilogue.bias, rules,
                                              result, kernels, threads);
               }
             }
             gather_multiply(input, filters,
                             optional<const T>("packed", packed, {packed_size(filters, kernels)}),
                             mirrored, epilogue, rules, result, kernels, threads);
           });
         });

  define(module, "weight_gradient",
         [](Array features, Array grad, Array table, Optional order, Result result, Name simd,
            int threads) {
           const Unlocked unlocked;
           with_stored(features, [&](auto zero) {
             using S = decltype(zero);
             const auto filters = gradient_view<Sum<S>>(result);
             const auto& kernels = simd_named(simd).on(zero);
             const auto rules = table_view(table, order, filters.taps);
             const auto input =
                 matrix<const S>("features", features, kAny, filters.groups * filters.inputs);
             const auto grads =
                 matrix<const S>("grad", grad, rules.columns, filters.groups * filters.outputs);
             if constexpr (std::is_same_v<S, Sum<S>>) {
               if (filters.is_depthwise() && !rules.order) {
                 return depthwise_gradient(input, grads, rules, filters, kernels, threads);
               }
             }
             weight_gradient(input, grads, rules, filters, kernels, threads);
           });
         });

  define(module, "local_multiply",
         [](Array features, Array weight, Array table, bool mirrored, Array input_positions,
            Array output_positions, bool by_input, Result output, const std::string& simd,
            int threads) {
           const Unlocked unlocked;
           with_float(features, [&](auto zero) {
             using T = decltype(zero);
             const auto filters = weight_view<const T>(weight);
             const auto rules = matrix<const i32>("table", table, filters.taps);
             const auto input = matrix<const T>("features", features, kAny, filters.inputs);
             local_multiply(
                 input, filters, mirrored, rules,
                 positions_view(input_positions, input.rows, by_input ? filters.groups : kAny),
                 positions_view(output_positions, rules.columns, by_input ? kAny : filters.groups),
                 by_input, matrix<T>("output", output, rules.columns, filters.outputs),
                 simd_named(simd).on(zero), threads);
           });
         });

  define(module, "local_gradient",
         [](Array features, Array grad, Array table, Array positions, Result result,
            const std::string& simd, int threads) {
           const Unlocked unlocked;
           with_float(features, [&](auto zero) {
             using T = decltype(zero);
             const auto filters = weight_view<T>(result);
             const auto rules = matrix<const i32>("table", table, filters.taps);
             local_gradient(matrix<const T>("features", features, kAny, filters.inputs),
                            matrix<const T>("grad", grad, rules.columns, filters.outputs), rules,
                            positions_view(positions, rules.columns, filters.groups), filters,
                            simd_named(simd).on(zero), threads);
           });
         });
}

}  // namespace sparseconv
