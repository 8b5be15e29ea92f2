// The two places in dygraph's C++ that treat a CPU tensor differently from a GPU's.
#include <unordered_set>

#include "halves.h"
#include "overrides.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/utils/small_vector.h"

// The wheel has no headers for these.
namespace paddle::imperative {
using TensorLists = small_vector<std::vector<Tensor>, 15>;
template <typename T>
void TensorAdd(const T& from, T* to);
template <typename T>
phi::DataType GetAmpDestDtype(const std::string& op, const small_vector<std::vector<T>, 15>& inputs);
class AmpOperators {
 public:
  static AmpOperators& Instance();
  std::shared_ptr<std::unordered_set<std::string>> GetMutableUnsupportedOps(const phi::DataType& dtype);
};
}  // namespace paddle::imperative

namespace cpu_half {
namespace {
thread_local bool is_picking_dtype = false;
}  // namespace
}  // namespace cpu_half

// With master_grad a half gradient is added to an fp32 one, which the CPU path rejects.
template <>
void paddle::imperative::TensorAdd(const Tensor& from, Tensor* to) {
  using namespace cpu_half;
  static const auto original = Original(&TensorAdd<Tensor>);
  if (!from.is_dense_tensor() || !IsHalf(from.dtype())) return original(from, to);
  const auto& half = *static_cast<const DenseTensor*>(from.impl().get());
  if (to->dtype() == DataType::FLOAT32) return original(Tensor(std::make_shared<DenseTensor>(Widen(half))), to);
  if (to->dtype() != from.dtype() || !to->is_dense_tensor() || !half.initialized() || !to->initialized() ||
      to->numel() != from.numel()) {
    return original(from, to);
  }
  // The wheel's sum of two half gradients truncates instead of rounding.
  auto* total = static_cast<DenseTensor*>(to->impl().get());
  DenseTensor sum = Widen(*total);
  const DenseTensor part = Widen(half);
  auto* values = static_cast<float*>(sum.data());
  const auto* added = static_cast<const float*>(part.data());
  for (int64_t at = 0, count = sum.numel(); at < count; ++at) values[at] += added[at];
  if (!total->meta().is_contiguous()) *total = DenseTensor();
  Narrow(sum, from.dtype(), total);
}

// auto_cast keeps a dense CPU tensor in fp32. While it picks an op's dtype, the CPU is therefore
// reported as pinned memory, whose tensors it does cast.
template <>
phi::DataType paddle::imperative::GetAmpDestDtype(const std::string& op, const TensorLists& inputs) {
  using namespace cpu_half;
  static const auto original = Original(&GetAmpDestDtype<Tensor>);
  struct Picking {
    Picking() { is_picking_dtype = true; }
    ~Picking() { is_picking_dtype = false; }
  } picking;
  return original(op, inputs);
}

bool phi::is_cuda_pinned_place(const Place& place) {
  return cpu_half::is_picking_dtype || place.GetType() == AllocationType::GPUPINNED;
}

namespace cpu_half {
namespace {
const Override tensor_add("TensorAdd", &paddle::imperative::TensorAdd<paddle::Tensor>);
const Override dtype_choice("GetAmpDestDtype", &paddle::imperative::GetAmpDestDtype<paddle::Tensor>);
const Override pinned_place("is_cuda_pinned_place", &phi::is_cuda_pinned_place);
}  // namespace

// A CUDA build fills this list from its kernels. In a CPU build it is empty.
extern "C" void cpu_half_keep_in_fp32(const char* op, bool in_bfloat16) {
  const DataType half = in_bfloat16 ? DataType::BFLOAT16 : DataType::FLOAT16;
  paddle::imperative::AmpOperators::Instance().GetMutableUnsupportedOps(half)->insert(op);
}

}  // namespace cpu_half
