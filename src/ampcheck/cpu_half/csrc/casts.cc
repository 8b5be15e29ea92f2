// Casts to and from the half types. The wheel's casts truncate to bf16, and round tiny fp16 values
// wrongly.
#include <map>

#include "halves.h"
#include "parts.h"

namespace cpu_half {
namespace {

using CastKernel = void (*)(const phi::DeviceContext&, const DenseTensor&, DataType, DenseTensor*);
std::map<DataType, CastKernel> paddles_casts;

// As on a GPU, every cast to or from a half type goes through fp32.
void Cast(const phi::DeviceContext& context, const DenseTensor& x, DataType to, DenseTensor* out) {
  const DataType from = x.dtype();
  if (from == to || (!IsHalf(from) && !IsHalf(to))) return paddles_casts.at(from)(context, x, to, out);
  DenseTensor source = x;
  if (out->Holder() == x.Holder()) {  // in place
    out->clear();
    out->Resize(source.dims());
  }
  if (IsHalf(from) && to == DataType::FLOAT32) {
    auto* values = static_cast<float*>(context.Alloc(&out->Resize(source.dims()), to));
    if (source.numel() > 0) Widen(source.data(), from, source.numel(), values);
    return;
  }
  if (from != DataType::FLOAT32) {
    DenseTensor wide;
    Cast(context, source, DataType::FLOAT32, &wide.Resize(source.dims()));
    source = wide;
  }
  if (IsHalf(to)) Narrow(source, to, out);
  else paddles_casts.at(DataType::FLOAT32)(context, source, to, out);
}

void CastBoxed(phi::KernelContext* context) {
  Cast(context->GetDeviceContext<phi::CPUContext>(), context->InputAt<DenseTensor>(0), context->AttrAt<DataType>(0),
       context->MutableOutputAt<DenseTensor>(0));
}

}  // namespace

void InstallCasts() {
  for (const auto& [key, kernel] : phi::KernelFactory::Instance().kernels()["cast"]) {
    if (key == CpuKey(key.dtype())) paddles_casts[key.dtype()] = kernel.GetVariadicKernelFn<CastKernel>();
  }
  for (const auto& [dtype, kernel] : paddles_casts) Register("cast", dtype, CastBoxed, reinterpret_cast<void*>(&Cast));
}

}  // namespace cpu_half
