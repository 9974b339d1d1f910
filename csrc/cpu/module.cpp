// The Python module. It takes DLPack capsules of tensors that torch allocated, checks them, and
// runs the kernel without the GIL.
#include "../grid/hash_grid.h"
#include "arguments.h"
#include "channelwise.h"
#include "local.h"
#include "merge.h"

namespace sparseconv {
namespace {

using Unlocked = nb::gil_scoped_release;

// An uninitialised array for DLPack, which is floating-point or else signed. Floats of two bytes
// are bfloat16.
nb::ndarray<> allocate(const std::vector<std::size_t>& shape, bool floating,
                       std::uint8_t item_size) {
  require(item_size == 2 || item_size == 4 || item_size == 8, "item_size", "is not 2, 4 or 8");
  std::size_t bytes = item_size;
  for (const std::size_t size : shape) {
    require(size > 0, "shape", "is empty");
    if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
  }
  Block* const block = new Block(bytes);
  const nb::capsule owner(block, [](void* held) noexcept { delete static_cast<Block*>(held); });
  using Code = nb::dlpack::dtype_code;
  const Code code = !floating ? Code::Int : item_size == 2 ? Code::Bfloat : Code::Float;
  const nb::dlpack::dtype type{static_cast<std::uint8_t>(code),
                               static_cast<std::uint8_t>(8 * item_size), 1};
  return nb::ndarray<>(block->data(), shape.size(), shape.data(), owner, nullptr, type);
}

void bind_sites(nb::module_& module) {
  define(module, "hash_grid", [](Array coords, Result grid, int threads) {
    const Unlocked unlocked;
    const Coords sites = coords_view(coords);
    return hash_grid(sites, elements<i64>("grid", grid, {grid_words(sites.rows)}), threads);
  });

  define(module, "distinct", [](Array coords, Result first, Result inverse, int threads) {
    const Unlocked unlocked;
    const Coords sites = coords_view(coords);
    return distinct(sites, elements<i64>("first", first, {sites.rows}),
                    elements<i64>("inverse", inverse, {sites.rows}), threads);
  });

  define(module, "neighbours",
         [](Array coords, Array grid, Array queries, const Integers& stride,
            const Integers& offsets, Result table, int threads) {
           const Unlocked unlocked;
           const Coords sites = coords_view(coords);
           const Coords asked = matrix<const i32>("queries", queries, kAny, sites.columns);
           const auto taps = offsets_view(sites, stride, offsets);
           neighbours(sites, elements<const i64>("grid", grid, {grid_words(sites.rows)}), asked,
                      stride.data(), taps, matrix<i32>("table", table, taps.rows, asked.rows),
                      threads);
         });

  define(module, "reach",
         [](Array coords, const Integers& stride, const Integers& offsets, bool transposed,
            const Integers& shape, nb::callable allocate, int threads) {
           Result list;
           const Unlocked unlocked;
           const Coords sites = coords_view(coords);
           require(shape.empty() || shape.size() == stride.size(), "shape",
                   "needs one value per axis");
           const auto allocate_list = [&](i64 count) {
             const nb::gil_scoped_acquire locked;
             list = nb::cast<Result>(allocate(count));
             require_apart({Extent(list), Extent(coords)});
             return matrix<i32>("list", list, count, sites.columns).data;
           };
           reach(sites, stride.data(), offsets_view(sites, stride, offsets), transposed,
                 shape.empty() ? nullptr : shape.data(), allocate_list, threads);
         });

  define(module, "reverse", [](Array table, Result reversed, int threads) {
    const Unlocked unlocked;
    const auto forward = matrix<const i32>("table", table);
    reverse(forward, matrix<i32>("reversed", reversed, forward.rows), threads);
  });

  define(module, "quantize",
         [](Array points, const std::vector<double>& origin, const std::vector<double>& size,
            Result coords, int threads) {
           const Unlocked unlocked;
           require(origin.size() == size.size(), "origin", "needs one value per axis");
           coords_view(coords);
           return with_float(points, [&](auto zero) {
             const auto from = matrix<const decltype(zero)>("points", points, kAny, size.size());
             return quantize(from, origin.data(), size.data(),
                             matrix<i32>("coords", coords, from.rows, 1 + from.columns), threads);
           });
         });
}

void bind_convolution(nb::module_& module) {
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

void bind_norm(nb::module_& module) {
  define(module, "moments",
         [](Array features, Result mean, Result variance, OptionalResult running_mean,
            OptionalResult running_variance, OptionalResult batches, double momentum,
            const std::string& simd, int threads) {
           const Unlocked unlocked;
           with_stored(features, [&](auto zero) {
             using S = decltype(zero);
             using T = Sum<S>;
             const auto input = matrix<const S>("features", features);
             require(input.rows > 0 && input.columns > 0, "features", "is empty");
             T* const means = elements<T>("mean", mean, {input.columns});
             T* const variances = elements<T>("variance", variance, {input.columns});
             const Running<T> running{
                 optional<T>("running_mean", running_mean, {input.columns}),
                 optional<T>("running_variance", running_variance, {input.columns}),
                 optional<i64>("batches", batches, {}), static_cast<T>(momentum)};
             moments(input, means, variances, simd_named(simd).on(zero), threads);
             track(running, means, variances, input.rows, input.columns);
           });
         });

  define(module, "normalize",
         [](Array features, Array mean, Array variance, Array weight, Array bias, double eps,
            bool relu, Optional residual, Result output, const std::string& simd, int threads) {
           const Unlocked unlocked;
           with_stored(features, [&](auto zero) {
             using S = decltype(zero);
             using T = Sum<S>;
             const auto input = matrix<const S>("features", features);
             normalize(input,
                       norm_view<T>({&mean, &variance, &weight, &bias}, input.columns, eps, relu),
                       optional<const S>("residual", residual, {input.rows, input.columns}),
                       elements<S>("output", output, {input.rows, input.columns}),
                       simd_named(simd).on(zero), threads);
           });
         });

  define(
      module, "normalize_gradient",
      [](Array features, Array mean, Array variance, Array weight, Array bias, double eps,
         bool relu, Optional output, Array grad, Result grad_features, OptionalResult grad_residual,
         Result grad_weight, Result grad_bias, const std::string& simd, int threads) {
        const Unlocked unlocked;
        with_stored(features, [&](auto zero) {
          using S = decltype(zero);
          using T = Sum<S>;
          const auto input = matrix<const S>("features", features);
          const std::initializer_list<i64> shape = {input.rows, input.columns};
          require(output.index() || !grad_residual.index(), "output",
                  "is needed for grad_residual");
          normalize_gradient(
              input, norm_view<T>({&mean, &variance, &weight, &bias}, input.columns, eps, relu),
              optional<const S>("output", output, shape), elements<const S>("grad", grad, shape),
              elements<S>("grad_features", grad_features, shape),
              optional<S>("grad_residual", grad_residual, shape),
              elements<T>("grad_weight", grad_weight, {input.columns}),
              elements<T>("grad_bias", grad_bias, {input.columns}), simd_named(simd).on(zero),
              threads);
        });
      });
}

void bind_reductions(nb::module_& module) {
  define(module, "gather_max",
         [](Array features, Array table, Result output, Result winners, const std::string& simd,
            int threads) {
           const Unlocked unlocked;
           with_float(features, [&](auto zero) {
             using T = decltype(zero);
             const auto input = matrix<const T>("features", features);
             const auto rules = matrix<const i32>("table", table);
             gather_max(input, rules, matrix<T>("output", output, rules.columns, input.columns),
                        elements<i32>("winners", winners, {rules.columns, input.columns}),
                        simd_named(simd).on(zero), threads);
           });
         });

  define(module, "gather_won",
         [](Array features, Array winners, Array table, Result output, const std::string& simd,
            int threads) {
           const Unlocked unlocked;
           with_float(features, [&](auto zero) {
             using T = decltype(zero);
             const auto input = matrix<const T>("features", features);
             const auto rules = matrix<const i32>("table", table);
             gather_won(input, elements<const i32>("winners", winners, {input.rows, input.columns}),
                        rules, matrix<T>("output", output, rules.columns, input.columns),
                        simd_named(simd).on(zero), threads);
           });
         });

  define(
      module, "blend",
      [](Array features, Array table, Array shares, bool adjoint, Result output,
         const std::string& simd, int threads) {
        const Unlocked unlocked;
        with_float(features, [&](auto zero) {
          using T = decltype(zero);
          const auto rules = matrix<const i32>("table", table);
          const auto input = matrix<const T>("features", features, adjoint ? rules.columns : kAny);
          blend(input, rules, elements<const T>("shares", shares, {rules.rows, rules.columns}),
                adjoint, matrix<T>("output", output, adjoint ? kAny : rules.columns, input.columns),
                simd_named(simd).on(zero), threads);
        });
      });

  define(module, "sum_rows",
         [](Array features, Array index, Result sums, OptionalResult sizes, int threads) {
           const Unlocked unlocked;
           with_float(features, [&](auto zero) {
             using T = decltype(zero);
             const auto from = matrix<const T>("features", features);
             const auto to = matrix<T>("sums", sums, kAny, from.columns);
             sum_rows(from, elements<const i64>("index", index, {from.rows}), to,
                      optional<T>("sizes", sizes, {to.rows, 1}), threads);
           });
         });

  define(module, "argmax_rows", [](Array features, Array index, Result winners, int threads) {
    const Unlocked unlocked;
    with_float(features, [&](auto zero) {
      const auto from = matrix<const decltype(zero)>("features", features);
      argmax_rows(from, elements<const i64>("index", index, {from.rows}),
                  matrix<i64>("winners", winners, kAny, from.columns), threads);
    });
  });
}

}  // namespace
}  // namespace sparseconv

NB_MODULE(_native, module) {
  std::vector<std::string> levels;
  for (const auto& level : sparseconv::simd_levels()) levels.push_back(level.name);
  module.attr("simd_levels") = nanobind::cast(levels);
#ifdef _OPENMP
  module.attr("openmp") = true;
#else
  module.attr("openmp") = false;
#endif
  module.attr("large_bytes") = sparseconv::kLargeBytes;
  module.def("allocate", sparseconv::allocate);
  sparseconv::bind_sites(module);
  sparseconv::bind_convolution(module);
  sparseconv::bind_norm(module);
  sparseconv::bind_reductions(module);
}
