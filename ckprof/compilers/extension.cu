// Comes before a PyTorch extension, and lets Python call one of its functions.
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

// The file's own bindings become templates that nothing instantiates, so it registers nothing.
#undef PYBIND11_MODULE
#undef TORCH_LIBRARY
#undef TORCH_LIBRARY_FRAGMENT
#undef TORCH_LIBRARY_IMPL
#define CKPROF_UNUSED(m) template <class ckprof_t> void C10_ANONYMOUS_VARIABLE(ckprof_bindings)(ckprof_t& m)
#define PYBIND11_MODULE(name, m, ...) CKPROF_UNUSED(m)
#define TORCH_LIBRARY(name, m) CKPROF_UNUSED(m)
#define TORCH_LIBRARY_FRAGMENT(name, m) CKPROF_UNUSED(m)
#define TORCH_LIBRARY_IMPL(name, key, m) CKPROF_UNUSED(m)

namespace ckprof {

template <class Result, class... Parameters> constexpr size_t count_of(Result (*)(Parameters...)) {
  return sizeof...(Parameters);
}

// `call` is a dict, which has a tuple of arguments under each number that the function might take.
template <auto function> void with_tensors(PyObject* call) {
  static const pybind11::handle wrapped = pybind11::cpp_function(function).release();
  auto dict = pybind11::reinterpret_borrow<pybind11::dict>(call);
  const pybind11::int_ count(count_of(function));
  dict["result"] = wrapped(*pybind11::tuple(dict[count]));
  dict["count"] = count;
}

}  // namespace ckprof
