// One call of a half kernel: widen the inputs, compute in fp32, round the results.
#pragma once

#include <climits>
#include <functional>
#include <string>

#include "halves.h"
#include "paddle/utils/small_vector.h"

namespace cpu_half {

// A kernel's inputs or outputs. Each argument is any number of tensors, and a tensor may be null.
template <typename Tensor>
struct Tensors {
  paddle::small_vector<Tensor*, 16> all;
  paddle::small_vector<int, 16> ends;

  void EndArgument() { ends.push_back(all.size()); }
  int Start(int argument) const { return argument ? ends[argument - 1] : 0; }
  int Count(int argument) const { return ends[argument] - Start(argument); }
  Tensor*& At(int argument, int index = 0) { return all[Start(argument) + index]; }
};

constexpr double kChannelsLast = -1000, kAdds = -1001;

struct Arguments {
  Tensors<const DenseTensor> inputs;
  // The bool, integer and float ones. A data format with its channels last is kChannelsLast, the
  // reduction "add" is kAdds, and any other is 0. A bool may be changed.
  paddle::small_vector<double, 16> attributes;
  Tensors<DenseTensor> outputs;
};

inline int64_t IndexAt(const DenseTensor& indices, int64_t at) {
  switch (indices.dtype()) {
    case DataType::INT64: return indices.data<int64_t>()[at];
    case DataType::INT32: return indices.data<int32_t>()[at];
    case DataType::INT16: return indices.data<int16_t>()[at];
    case DataType::INT8: return indices.data<int8_t>()[at];
    default: return indices.data<uint8_t>()[at];
  }
}

// An fp32 implementation that replaces Paddle's CPU kernel.
using Formula = void (*)(Arguments&);

// The indexes of an optimizer kernel's arguments. The parameter is its first input and output.
struct MasterWeights {
  int input = -1, output = -1, multi_precision = -1, skip_update = -1;
};

// How an op's GPU kernel differs from "the CPU's fp32 kernel, rounded".
struct Traits {
  Formula formula = nullptr;
  Formula afterwards = nullptr;  // corrects what the CPU's kernel gave
  MasterWeights master;
  int inputs_of_one_dtype = INT_MAX;  // how many of the leading arguments must have the same float dtype
  int gradient_like_parameter = -1;  // an optimizer's input that must have the parameter's dtype
  int gradient_factor = -1;          // the attribute that multiplies input 1, and that the CPU ignores
  bool has_half_velocity = false;    // without master weights, though shape inference says fp32
  bool has_fp32_statistics = false;
  bool wraps_fp32 = false;  // whether these traits apply to the fp32 kernel too
};

Traits TraitsOf(const std::string& op);

struct HalfOp {
  std::string name;
  DataType dtype;
  Traits traits;
  std::string refusal;  // the error of every call, if CUDA lacks this kernel
};

// `run_fp32` calls Paddle's kernel on `arguments`, which by then hold the fp32 stand-ins.
void RunInFp32(const HalfOp& op, Arguments& arguments, const std::function<void()>& run_fp32);

}  // namespace cpu_half
