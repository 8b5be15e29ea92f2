// Paddle's CPU reshard refuses half tensors, so each of its functions gets an fp32 copy to work on.
#include <stdexcept>

#include "halves.h"
#include "overrides.h"
#include "paddle/phi/core/distributed/auto_parallel/dist_tensor.h"
#include "paddle/phi/core/distributed/auto_parallel/reshard/reshard_function_registry.h"
#include "parts.h"

namespace phi::distributed {
// The wheel's version crashes unless a custom device is loaded.
Place GetDefaultPlace() { return CPUPlace(); }
}  // namespace phi::distributed

namespace cpu_half {
namespace {

using phi::distributed::DistTensor;
using phi::distributed::ReshardFunction;
using phi::distributed::TensorDistAttr;

const Override default_place("GetDefaultPlace", &phi::distributed::GetDefaultPlace);

class HalfReshard : public ReshardFunction {
 public:
  explicit HalfReshard(std::unique_ptr<ReshardFunction> inner) : inner_(std::move(inner)) {}

  bool IsSuitable(const DistTensor& in, const TensorDistAttr& to) override { return inner_->IsSuitable(in, to); }
  std::string Name() override { return inner_->Name(); }

  void Eval(phi::DeviceContext* context, const DistTensor& in, const TensorDistAttr& to, DistTensor* out) override {
    const DataType half = in.dtype();
    if (!IsHalf(half)) return inner_->Eval(context, in, to, out);
    DistTensor wide_in(in.dims(), in.dist_attr()), wide_out(DataType::FLOAT32);
    *wide_in.unsafe_mutable_value() = Widen(in.value());
    StandingFor scope(half);
    inner_->Eval(context, wide_in, to, &wide_out);
    DenseTensor local;
    if (wide_out.value().initialized()) {
      Narrow(wide_out.value(), half, &local);
    } else {  // this rank holds no part of the result
      phi::DenseTensorMeta meta = wide_out.value().meta();
      meta.dtype = half;
      local = DenseTensor(std::make_shared<phi::Allocation>(nullptr, 0, phi::CPUPlace()), meta);
    }
    *out->unsafe_mutable_value() = local;
    SetDistProps(out, wide_out.dims(), wide_out.dist_attr());
  }

 private:
  std::unique_ptr<ReshardFunction> inner_;
};

}  // namespace

void InstallHalfReshard() {
  auto& functions = phi::distributed::GetReshardFunctionList();
  if (functions.empty()) throw std::runtime_error("this Paddle has no reshard functions");
  for (auto& function : functions) function = std::make_unique<HalfReshard>(std::move(function));
}

}  // namespace cpu_half
