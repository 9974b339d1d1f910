// Views of a call's arguments. Each checks every type and shape that a kernel relies on.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstring>
#include <stdexcept>
#include <tuple>

#include "convolution.h"
#include "norm.h"
#include "sites.h"

template <>
struct nanobind::detail::dtype_traits<sparseconv::BFloat16> {
  static constexpr dlpack::dtype value{static_cast<std::uint8_t>(dlpack::dtype_code::Bfloat), 16,
                                       1};
  static constexpr auto name = const_name("bfloat16");
};

namespace sparseconv {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro, nb::device::cpu>;
using Result = nb::ndarray<nb::device::cpu>;
using Optional = std::variant<bool, Array>;  // False for an operand that is absent.
using OptionalResult = std::variant<bool, Result>;
using Integers = std::vector<i32>;
using Unlocked = nb::gil_scoped_release;

constexpr i64 kAny = -1;
constexpr int kMaxThreads = 4096;
constexpr i64 kMaxWeight = i64{1} << 48;  // Padding it for any kernel cannot overflow.

inline void require(bool holds, const char* name, const char* complaint) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + complaint);
}

// The bytes from an argument's lowest element to its highest, or none.
struct Extent {
  std::uintptr_t begin = 0, end = 0;
  bool is_result = false;

  template <class Other>
  explicit Extent(const Other&) {}

  template <class Operand>
  explicit Extent(const std::variant<bool, Operand>& operand) {
    if (operand.index()) *this = Extent(std::get<Operand>(operand));
  }

  template <class... Traits>
  explicit Extent(const nb::ndarray<Traits...>& array)
      : is_result(std::is_same_v<nb::ndarray<Traits...>, Result>) {
    if (array.size() == 0) return;
    begin = reinterpret_cast<std::uintptr_t>(array.data()), end = begin + array.itemsize();
    for (std::size_t axis = 0; axis < array.ndim(); ++axis) {
      const i64 stride = array.stride(axis);
      (stride < 0 ? begin : end) += (array.shape(axis) - 1) * stride * array.itemsize();
    }
  }
};

// A result written over another argument could change an index that has already been checked.
inline void require_apart(std::initializer_list<Extent> extents) {
  for (const Extent& result : extents) {
    if (!result.is_result) continue;
    for (const Extent& other : extents) {
      require(&other == &result || other.end <= result.begin || result.end <= other.begin,
              "a result", "shares memory with another argument");
    }
  }
}

// Binds a kernel, with the checks that all need. Its last argument is the number of threads.
template <class Returned, class... Arguments>
void define(nb::module_& module, const char* name, Returned (*kernel)(Arguments...)) {
  module.def(name, [kernel](Arguments... arguments) {
    const int threads = std::get<sizeof...(Arguments) - 1>(std::tie(arguments...));
    require(threads >= 1 && threads <= kMaxThreads, "threads", "is not from 1 to 4096");
    require_apart({Extent(arguments)...});
    return kernel(std::forward<Arguments>(arguments)...);
  });
}

template <class Lambda>
void define(nb::module_& module, const char* name, Lambda kernel) {
  define(module, name, +kernel);
}

template <class T, class Operand>
T* elements(const char* name, const Operand& array, std::initializer_list<i64> shape,
            bool contiguous = true) {
  require(array.dtype() == nb::dtype<std::remove_const_t<T>>(), name, "has the wrong dtype");
  require(array.ndim() == shape.size(), name, "has the wrong number of dimensions");
  const auto address = reinterpret_cast<std::uintptr_t>(array.data());
  require(address || array.size() == 0, name, "has no memory");
  require(address % alignof(T) == 0, name, "is not aligned to its dtype");
  u64 step = 1;
  for (std::size_t axis = shape.size(); axis--;) {
    const i64 size = array.shape(axis), wanted = shape.begin()[axis];
    require(wanted == kAny || size == wanted, name, "has the wrong shape");
    require(!contiguous || array.size() == 0 || size == 1 || u64(array.stride(axis)) == step, name,
            "is not contiguous");
    step *= size;
  }
  return static_cast<T*>(array.data());
}

template <class T, class Operand>
T* optional(const char* name, const std::variant<bool, Operand>& operand,
            std::initializer_list<i64> shape) {
  const Operand* array = std::get_if<Operand>(&operand);
  return array ? elements<T>(name, *array, shape) : nullptr;
}

template <class T, class Operand>
Matrix<T> matrix(const char* name, const Operand& array, i64 rows = kAny, i64 columns = kAny) {
  T* data = elements<T>(name, array, {rows, columns});
  require(array.shape(0) <= kMaxRows && array.shape(1) <= kMaxRows, name, "is 2^31 long or more");
  return {data, static_cast<i64>(array.shape(0)), static_cast<i64>(array.shape(1))};
}

template <class T, class Operand>
Weight<T> weight_view(const Operand& array, bool contiguous = !std::is_const_v<T>) {
  T* data = elements<T>("weight", array, {kAny, kAny, kAny, kAny}, contiguous);
  require(array.size() > 0, "weight", "is empty");
  require(array.size() <= kMaxWeight, "weight", "has over 2^48 elements");
  const i64* size = array.shape_ptr();
  const i64* stride = array.stride_ptr();
  return {data, size[0], size[1], size[2], size[3], stride[0], stride[1], stride[2], stride[3]};
}

// A weight's gradient, in any order of axes that `weight_gradient` can write.
template <class T>
Weight<T> gradient_view(const Result& array) {
  Weight<T> weight = weight_view<T>(array, false);
  std::array<std::pair<i64, i64>, 4> axes;  // stride and size
  for (int axis = 0; axis < 4; ++axis) axes[axis] = {array.stride(axis), array.shape(axis)};
  std::sort(axes.begin(), axes.end());
  i64 step = 1;
  for (const auto& [stride, size] : axes) {
    require(size == 1 || stride == step, "weight", "has gaps or overlaps");
    step *= size;
  }
  if (weight.outputs == 1) weight.output_stride = 1;  // Any stride serves an axis of one.
  if (weight.inputs == 1) weight.input_stride = 1;
  if (weight.taps == 1)
    weight.tap_stride = weight.output_stride == 1 || weight.input_stride == 1 ? 0 : 1;
  require(weight.tap_stride == 1 || weight.output_stride == 1 || weight.input_stride == 1, "weight",
          "has its groups innermost");
  return weight;
}

inline Table table_view(const Array& array, const Optional& order, i64 taps) {
  const auto table = matrix<const i32>("table", array, taps);
  const i32* rows = optional<const i32>("order", order, {table.columns});
  if (rows) {
    std::vector<char> named(table.columns + 1);  // The last stands for all that are not rows.
    char* const marks = named.data();
    const u32 count = table.columns;
    for (u32 at = 0; at < count; ++at) marks[std::min<u32>(rows[at], count)] = true;
    require(!std::memchr(marks, false, count), "order", "does not name each output row once");
  }
  return {table, rows};
}

inline std::array<const Array*, 4> all_given(std::array<const Optional*, 4> vectors) {
  std::array<const Array*, 4> given;
  for (int at = 0; at < 4; ++at) {
    given[at] = std::get_if<Array>(vectors[at]);
    require(given[at], "a vector of the norm", "is missing");
  }
  return given;
}

template <class T>
Normalisation<T> norm_view(std::array<const Array*, 4> vectors, i64 channels, double eps,
                           bool relu) {
  require(channels > 0, "features", "has no channels");
  const auto vector = [&](int at) {
    return elements<const T>("a vector of the norm", *vectors[at], {channels});
  };
  return {vector(0), vector(1), vector(2), vector(3), eps, relu};
}

template <class Operand>
Coords coords_view(const Operand& array) {
  const Coords coords = matrix<const i32>("coords", array);
  require(coords.columns >= 2 && coords.columns <= 1 + kMaxDimensions, "coords",
          "needs 2 to 7 columns");
  return coords;
}

inline Matrix<const i32> offsets_view(Coords coords, const Integers& stride,
                                      const Integers& offsets) {
  const i64 dimensions = coords.columns - 1, size = offsets.size();
  require(static_cast<i64>(stride.size()) == dimensions, "stride", "needs one value per axis");
  require(*std::min_element(stride.begin(), stride.end()) > 0, "stride", "is not positive");
  require(size > 0 && size % dimensions == 0, "offsets", "needs one value per tap and axis");
  return {offsets.data(), size / dimensions, dimensions};
}

inline const i64* positions_view(const Array& array, i64 rows, i64 count) {
  const i64* positions = elements<const i64>("positions", array, {rows});
  const auto has_filter = [=](i64 position) { return position >= 0 && position < count; };
  require(count == kAny || std::all_of(positions, positions + rows, has_filter), "positions",
          "names a filter that the weight lacks");
  return positions;
}

// Calls `body` with a zero of the array's floating-point type.
template <class Body>
auto with_float(const Array& array, Body body) {
  return array.dtype() == nb::dtype<double>() ? body(0.0) : body(0.0f);
}

// As `with_float`, for a kernel that also takes rows of bfloat16.
template <class Body>
auto with_stored(const Array& array, Body body) {
  return array.dtype() == nb::dtype<BFloat16>() ? body(BFloat16{}) : with_float(array, body);
}

inline const SimdLevel& simd_named(const std::string& name) {
  for (const SimdLevel& level : simd_levels()) {
    if (name == level.name) return level;
  }
  if (name == stand_in_level().name) return stand_in_level();
  throw std::invalid_argument("this processor cannot run the SIMD level " + name);
}

// Calls `body` with a zero of the type that rows are stored in, and the kernels for them.
// `arithmetic` names that type, or is "as bfloat16" or "as int8" for float32 rows that are rounded.
template <class Body>
auto with_arithmetic(const std::string& arithmetic, const std::string& simd, Body body) {
  const SimdLevel& level = simd_named(simd);
  if (arithmetic == "float64") return body(0.0, level.float64);
  if (arithmetic == "bfloat16") return body(BFloat16{}, level.bfloat16);
  const Multiply<float>* multiply = arithmetic == "float32"       ? &level.float32
                                    : arithmetic == "as bfloat16" ? level.as_bfloat16
                                    : arithmetic == "as int8"     ? level.as_int8
                                                                  : nullptr;
  require(multiply, "arithmetic", "is not one that this SIMD level has");
  return body(0.0f, level.float32.with(*multiply));
}

// The words of a row that has so many groups of so many channels.
inline i64 checked_words(i64 groups, i64 channels, Format format) {
  require(groups > 0 && groups <= kMaxRows && channels > 0 && channels <= kMaxRows, "channels",
          "are not from 1 to 2^31 - 1");
  require(!has_bytes(format) || (channels >= kMinByteChannels && channels <= kMaxByteChannels),
          "channels", "are too few or too many for int8");
  return groups * row_words(channels, format);
}

// Rows to multiply: numbers if they need no encoding, or else words, which Python holds as int32.
template <class T, class Operand>
Matrix<T> words_view(const char* name, const Operand& array, i64 rows, i64 width, Format format) {
  if (format == Format::kExact) return matrix<T>(name, array, rows, width);
  const auto words =
      matrix<std::conditional_t<std::is_const_v<T>, const i32, i32>>(name, array, rows, width);
  return {reinterpret_cast<T*>(words.data), words.rows, words.columns};
}

// Where rows of so many channels are to go as words.
template <class T>
Words<T> words_target(const Result& words, const Optional& gains, i64 rows, i64 groups,
                      i64 channels, Format format) {
  require(groups > 0 && channels % groups == 0, "groups", "does not divide the channels");
  const i64 width = checked_words(groups, channels / groups, format);
  return {words_view<T>("words", words, rows, width, format).data, width,
          optional<const T>("gains", gains, {channels})};
}

}  // namespace sparseconv
