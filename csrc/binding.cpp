#include <pybind11/pybind11.h>

#include "launch.h"

PYBIND11_MODULE(_cuda, module) {
  module.doc() = "The CUDA kernels, on raw addresses. Call them through specforce.ops.";
  module.attr("SHARED_TOKENS") = specforce::shared_tokens();
  module.def("probe", &specforce::probe);
  module.def("commit", &specforce::commit);
}
