// What the reference kernels share. They compute in fp32, and round what they store.
#pragma once

#include <vector>

#include "errors.h"
#include "halves.h"
#include "jitter.h"
#include "paddle/phi/core/kernel_registry.h"
#include "parts.h"

namespace cpu_half::reference {

using phi::CPUContext;
using Floats = std::vector<float>;
using Order = std::vector<int64_t>;  // of the terms of a sum, from JitteredOrder
using Maybe = paddle::optional<DenseTensor>;

const std::vector<DataType> kHalves = {DataType::FLOAT16, DataType::BFLOAT16};
const std::vector<DataType> kHalvesAndFp32 = {DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32};

inline float Dot(const float* x, const float* y, const Order& order) {
  float sum = 0;
  for (int64_t at : order) sum += x[at] * y[at];
  return sum;
}

// A CUDA kernel reads each input as one type, and raises if it has another.
inline Floats Read(const DenseTensor& x, DataType dtype) {
  if (x.dtype() != dtype)
    Fail("an input is " + phi::DataTypeToString(x.dtype()) + ", and the kernel needs " + phi::DataTypeToString(dtype));
  Floats values(x.numel());
  if (values.empty()) return values;
  if (IsHalf(dtype)) Widen(x.data(), dtype, x.numel(), values.data());
  else std::copy_n(x.data<float>(), x.numel(), values.data());
  return values;
}

inline void Write(const CPUContext& context, const Floats& values, const phi::DDim& dims, DataType dtype, DenseTensor* out) {
  if (!out) return;
  void* memory = context.Alloc(&out->Resize(dims), dtype);
  if (IsHalf(dtype)) Narrow(values.data(), dtype, values.size(), memory);
  else std::copy(values.begin(), values.end(), static_cast<float*>(memory));
}

template <auto Function>
void Add(const std::string& op, const std::vector<DataType>& dtypes) {
  using Calls = phi::KernelImpl<decltype(Function), Function>;
  for (DataType dtype : dtypes) {
    phi::Kernel kernel(Calls::Compute, reinterpret_cast<void*>(&Calls::VariadicCompute));
    phi::KernelArgsParseFunctor<decltype(Function)>::Parse(CpuKey(dtype), kernel.mutable_args_def());
    phi::KernelFactory::Instance().kernels()[op][CpuKey(dtype)] = kernel;
  }
}

}  // namespace cpu_half::reference
