// The Python module's functions of coordinates and neighbour tables: see module.cpp.
#include "../grid/hash_grid.h"
#include "arguments.h"

namespace sparseconv {

void bind_sites(nb::module_& module) {
  define(module, "hash_grid", [](Array coords, Result grid, int threads) {
    const Unlocked unlocked;
    const Coords sites = coords_view(coords);
    return hash_grid(sites, elements<i64>("grid", grid, {grid_length(sites.rows)}), threads);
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
           neighbours(sites, elements<const i64>("grid", grid, {grid_length(sites.rows)}), asked,
                      stride.data(), taps, matrix<i32>("table", table, taps.rows, asked.rows),
                      threads);
         });

  // It returns what `allocate` gave, which is the sites.
  define(module, "reach",
         [](Array coords, const Integers& stride, const Integers& offsets, bool transposed,
            const Integers& shape, OptionalResult table, const nb::callable& check_links,
            const nb::callable& allocate, int threads) {
           const Coords sites = coords_view(coords);
           const auto taps = offsets_view(sites, stride, offsets);
           require(shape.empty() || shape.size() == stride.size(), "shape",
                   "needs one value per axis");
           const Matrix<i32> links{optional<i32>("table", table, {taps.rows, sites.rows}),
                                   table ? taps.rows : 0, sites.rows};
           nb::object result;
           const auto check = [&](i64 count, i64 bytes) {
             const nb::gil_scoped_acquire locked;
             check_links(count, bytes);
           };
           const auto allocate_sites = [&](i64 count) {
             const nb::gil_scoped_acquire locked;
             const Result reached = nb::cast<Result>(result = allocate(count));
             require_apart(reached, coords, table);
             return matrix<i32>("sites", reached, count, sites.columns).data;
           };
           {
             const Unlocked unlocked;
             reach(sites, stride.data(), taps, transposed, shape.empty() ? nullptr : shape.data(),
                   links, {check, allocate_sites}, simd_levels().back().float32.compact, threads);
           }
           return result;
         });

  // It returns what `allocate` gave, which is the sites and the table or None.
  define(module, "parents",
         [](Array coords, const Integers& stride, const Integers& shape, OptionalResult reversed,
            const nb::callable& allocate, int threads) {
           const Coords children = coords_view(coords);
           require(static_cast<i64>(stride.size()) == children.columns - 1, "stride",
                   "needs one value per axis");
           require(shape.empty() || shape.size() == stride.size(), "shape",
                   "needs one value per axis");
           i64 taps = reversed.has_value();
           for (const i32 step : stride) {
             require(step > 0, "stride", "is not positive");
             require((taps *= step) <= kMaxRows, "stride", "gives 2^31 taps or more");
           }
           i32* const links = optional<i32>("reversed", reversed, {taps, children.rows});

           nb::object results;
           const auto allocate_results = [&](i64 count) -> ParentMemory {
             const nb::gil_scoped_acquire locked;
             const auto [sites, table] =
                 nb::cast<std::tuple<Result, OptionalResult>>(results = allocate(count));
             require_apart(sites, table, coords, reversed);
             require(table.has_value() == reversed.has_value(), "table", "must come with reversed");
             return {elements<i32>("sites", sites, {count, children.columns}),
                     optional<i32>("table", table, {taps, count})};
           };
           {
             const Unlocked unlocked;
             parents(children, stride.data(), shape.empty() ? nullptr : shape.data(),
                     {links, taps, children.rows}, allocate_results, threads);
           }
           return results;
         });

  define(module, "reverse", [](Array table, Result reversed, int threads) {
    const Unlocked unlocked;
    const auto forward = matrix<const i32>("table", table);
    reverse(forward, matrix<i32>("reversed", reversed, forward.rows),
            simd_levels().back().float32.compact, threads);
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

}  // namespace sparseconv
