// Conversions between the half types and fp32.
#pragma once

#include <cstdint>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/dense_tensor.h"

namespace cpu_half {

using phi::DataType;
using phi::DenseTensor;

inline bool IsHalf(DataType type) { return type == DataType::FLOAT16 || type == DataType::BFLOAT16; }

const phi::CPUContext& Cpu();

void Widen(const void* from, DataType half, int64_t count, float* to);
// Rounds to nearest even, as CUDA does.
void Narrow(const float* from, DataType half, int64_t count, void* to);
// Rounds fp32 values to those that `type` can hold. Does nothing unless `type` is a half type.
void Round(float* values, DataType type, int64_t count);

// Returns an fp32 copy of a half tensor. If the tensor has a shape but no data, so does the copy.
DenseTensor Widen(const DenseTensor& x);
// Writes into the memory that `out` has, if that is large enough.
void Narrow(const DenseTensor& wide, DataType half, DenseTensor* out);

// While an instance exists, this thread's fp32 tensors represent tensors of `type`.
class StandingFor {
 public:
  explicit StandingFor(DataType type) : before_(current_) { current_ = type; }
  ~StandingFor() { current_ = before_; }
  StandingFor(const StandingFor&) = delete;

  static DataType Real(DataType seen) { return seen == DataType::FLOAT32 ? current_ : seen; }

 private:
  static inline thread_local DataType current_ = DataType::FLOAT32;
  DataType before_;
};

}  // namespace cpu_half
