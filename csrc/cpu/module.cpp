// The Python module. It takes tensors that torch allocated, checks them, and
// runs the kernel without the GIL.
#include "arguments.h"
#include "channelwise.h"
#include "merge.h"

namespace sparseconv {

void bind_sites(nb::module_& module);
void bind_products(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_survey(nb::module_& module);

namespace {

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
         [](Array features, const NormArgument& norm, bool relu, Optional residual, Result output,
            const std::string& simd, int threads) {
           const Unlocked unlocked;
           with_stored(features, [&](auto zero) {
             using S = decltype(zero);
             using T = Sum<S>;
             const auto input = matrix<const S>("features", features);
             normalize(input, norm_view<T>(norm, input.columns, relu),
                       optional<const S>("residual", residual, {input.rows, input.columns}),
                       elements<S>("output", output, {input.rows, input.columns}),
                       simd_named(simd).on(zero), threads);
           });
         });

  define(module, "normalize_gradient",
         [](Array features, const NormArgument& norm, bool relu, Optional output, Array grad,
            Result grad_features, OptionalResult grad_residual, Result grad_weight,
            Result grad_bias, const std::string& simd, int threads) {
           const Unlocked unlocked;
           with_stored(features, [&](auto zero) {
             using S = decltype(zero);
             using T = Sum<S>;
             const auto input = matrix<const S>("features", features);
             const std::initializer_list<i64> shape = {input.rows, input.columns};
             require(output || !grad_residual, "output", "is needed for grad_residual");
             normalize_gradient(input, norm_view<T>(norm, input.columns, relu),
                                optional<const S>("output", output, shape),
                                elements<const S>("grad", grad, shape),
                                elements<S>("grad_features", grad_features, shape),
                                optional<S>("grad_residual", grad_residual, shape),
                                elements<T>("grad_weight", grad_weight, {input.columns}),
                                elements<T>("grad_bias", grad_bias, {input.columns}),
                                simd_named(simd).on(zero), threads);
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

  define(module, "max_pool_backward",
         [](Array features, Array winners, Array table, Result output, const std::string& simd,
            int threads) {
           const Unlocked unlocked;
           with_float(features, [&](auto zero) {
             using T = decltype(zero);
             const auto input = matrix<const T>("features", features);
             const auto rules = matrix<const i32>("table", table);
             max_pool_backward(input,
                               elements<const i32>("winners", winners, {input.rows, input.columns}),
                               rules, matrix<T>("output", output, rules.columns, input.columns),
                               simd_named(simd).on(zero), threads);
           });
         });

  define(
      module, "weighted_gather",
      [](Array features, Array table, Array shares, bool adjoint, Result output,
         const std::string& simd, int threads) {
        const Unlocked unlocked;
        with_float(features, [&](auto zero) {
          using T = decltype(zero);
          const auto rules = matrix<const i32>("table", table);
          const auto input = matrix<const T>("features", features, adjoint ? rules.columns : kAny);
          weighted_gather(
              input, rules, elements<const T>("shares", shares, {rules.rows, rules.columns}),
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

  define(module, "join", [](Array first, Array second, Result output, int threads) {
    const Unlocked unlocked;
    with_stored(first, [&](auto zero) {
      using S = decltype(zero);
      const auto left = matrix<const S>("first", first);
      const auto right = matrix<const S>("second", second, left.rows);
      const auto joined = matrix<S>("output", output, left.rows, left.columns + right.columns);
      parallel_each(joined.columns ? joined.rows : 0, threads, [=](i64 row) {
        std::copy_n(right[row], right.columns, std::copy_n(left[row], left.columns, joined[row]));
      });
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
  sparseconv::bind_products(module);
  sparseconv::bind_groups(module);
  sparseconv::bind_survey(module);
  sparseconv::bind_norm(module);
  sparseconv::bind_reductions(module);
}
