// Tensors as arguments, through the C exchange interface of DLPack 1.3. That describes a tensor
// without allocating, and without this module being tied to a release of torch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>

#include "bfloat16.h"

namespace sparseconv {

namespace nb = nanobind;

// The start of DLPack's `DLPackExchangeAPI`, whose layout is fixed within a major version.
struct ExchangeApi {
  u32 major_version, minor_version;
  const void *previous_version, *unused_functions[3];
  int (*describe)(void* tensor, nb::dlpack::dltensor* description);
};

// A tensor on the CPU that a kernel reads. It owns nothing, so it lasts only as long as the call.
class Array {
 public:
  static constexpr int kMaxAxes = 4;

  // Returns false, with no Python error set, if the object is not such a tensor.
  bool describe(nb::handle object) noexcept {
    static PyObject* const kName = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    const nb::object capsule = nb::getattr(object.type(), kName, nb::none());
    if (capsule.is_none()) return false;
    const auto* api =
        static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    nb::dlpack::dltensor tensor;
    if (!api || api->major_version != 1 || !api->describe || api->describe(object.ptr(), &tensor)) {
      PyErr_Clear();
      return false;
    }
    data_ =
        reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset);
    dtype_ = tensor.dtype, ndim_ = tensor.ndim;
    // The sizes are copied, because another thread may change the tensor's once the GIL is free.
    std::copy_n(tensor.shape, axes(), shape_);
    std::copy_n(tensor.strides, axes(), strides_);
    return tensor.device.device_type == nb::device::cpu::value;
  }

  void* data() const { return data_; }
  nb::dlpack::dtype dtype() const { return dtype_; }
  std::size_t itemsize() const { return dtype_.bits / 8; }
  std::size_t ndim() const { return ndim_; }
  // The axes whose sizes are known. No kernel takes a tensor that has more.
  int axes() const { return std::min(ndim_, kMaxAxes); }
  i64 shape(int axis) const { return shape_[axis]; }
  i64 stride(int axis) const { return strides_[axis]; }

  u64 size() const {
    u64 count = 1;
    for (int axis = 0; axis < axes(); ++axis) count *= shape_[axis];
    return count;
  }

 private:
  void* data_ = nullptr;
  nb::dlpack::dtype dtype_;
  int ndim_ = 0;
  i64 shape_[kMaxAxes] = {}, strides_[kMaxAxes] = {};
};

// A tensor that a kernel writes.
struct Result : Array {};

}  // namespace sparseconv

template <class T>
struct nanobind::detail::type_caster<
    T, std::enable_if_t<std::is_base_of_v<sparseconv::Array, T>, int>> {
  NB_TYPE_CASTER(T, const_name("Tensor"))

  bool from_python(handle object, std::uint32_t, cleanup_list*) noexcept {
    return value.describe(object);
  }
};

template <>
struct nanobind::detail::dtype_traits<sparseconv::BFloat16> {
  static constexpr dlpack::dtype value{static_cast<std::uint8_t>(dlpack::dtype_code::Bfloat), 16,
                                       1};
  static constexpr auto name = const_name("bfloat16");
};
