#include "half_call.h"

#include <algorithm>
#include <vector>

#include "errors.h"
#include "jitter.h"

namespace cpu_half {
namespace {

void RefuseMixedDtypes(const HalfOp& op, const Tensors<const DenseTensor>& inputs) {
  const DenseTensor* first = nullptr;
  for (int at = 0; at < inputs.Start(std::min<int>(op.traits.inputs_of_one_dtype, inputs.ends.size())); ++at) {
    const DenseTensor* x = inputs.all[at];
    if (!x || !x->initialized() || !(IsHalf(x->dtype()) || x->dtype() == DataType::FLOAT32)) continue;
    if (!first) first = x;
    if (x->dtype() != first->dtype()) {
      Fail(op.name + " got mixed dtypes, " + phi::DataTypeToString(first->dtype()) + " and " +
           phi::DataTypeToString(x->dtype()) + ", which its GPU kernel refuses. A cast is missing.");
    }
  }
}

// Reads the gradient as the GPU's kernel does, and so raises what that raises.
void ReadGradientLikeParameter(const HalfOp& op, Tensors<const DenseTensor>& inputs) {
  if (op.traits.gradient_like_parameter < 0) return;
  const DenseTensor& gradient = *inputs.At(op.traits.gradient_like_parameter);
  if (gradient.dtype() == op.dtype) return;
  if (op.dtype == DataType::FLOAT16) gradient.data<phi::dtype::float16>();
  else gradient.data<phi::dtype::bfloat16>();
}

bool IsSameMemory(const DenseTensor& a, const DenseTensor& b) {
  return a.initialized() && a.Holder() == b.Holder() && a.offset() == b.offset() &&
         a.numel() == b.numel() && a.dtype() == b.dtype();
}

class StandIns {
 public:
  explicit StandIns(size_t most) { tensors_.reserve(most); }

  const DenseTensor* ForInput(const DenseTensor* x) {
    if (!x || !IsHalf(x->dtype())) return x;
    for (const Pair& input : inputs_) {
      if (input.real == x) return input.wide;
    }
    inputs_.push_back({x, &tensors_.emplace_back(Widen(*x))});
    return inputs_.back().wide;
  }

  // `untyped` is the dtype of an output whose shape inference named none.
  DenseTensor* ForOutput(DenseTensor* out, DataType untyped) {
    if (!out) return out;
    const DataType dtype = out->dtype() == DataType::UNDEFINED ? untyped : out->dtype();
    if (!IsHalf(dtype)) return out;
    RoundInto(out, dtype, NewOutput(*out));
    return outputs_.back().wide;
  }

  void RoundInto(DenseTensor* out, DataType dtype, DenseTensor* wide) { outputs_.push_back({out, dtype, wide}); }

  void Finish() {
    for (const auto& [real, dtype, wide] : outputs_) {
      // The kernel did not write this output.
      if (!wide->initialized() && wide->numel() != 0) continue;
      if (wide->dtype() == DataType::FLOAT32) Narrow(*wide, dtype, real);
      else real->ShareDataWith(*wide);
    }
  }

 private:
  // An in-place kernel may write only a part of its output, so that starts as the input.
  DenseTensor* NewOutput(const DenseTensor& out) {
    std::shared_ptr<phi::Allocation> memory;
    for (const Pair& input : inputs_) {
      if (input.real == &out) return input.wide;
      if (IsSameMemory(*input.real, out)) memory = input.wide->Holder();
    }
    phi::DenseTensorMeta meta = out.meta();
    meta.dtype = DataType::FLOAT32;
    meta.offset = 0;
    return &tensors_.emplace_back(memory, meta);
  }

  struct Pair {
    const DenseTensor* real;
    DenseTensor* wide;
  };
  struct Output {
    DenseTensor* real;
    DataType dtype;
    DenseTensor* wide;
  };
  std::vector<DenseTensor> tensors_;
  paddle::small_vector<Pair, 8> inputs_;
  paddle::small_vector<Output, 8> outputs_;
};

const DenseTensor* Given(Tensors<const DenseTensor>& inputs, int argument, int index = 0) {
  if (argument < 0 || index >= inputs.Count(argument)) return nullptr;
  const DenseTensor* x = inputs.At(argument, index);
  return x && x->initialized() ? x : nullptr;
}

// Most CPU optimizers ignore master weights, so pass them the master weight as the parameter.
void StepMasterWeights(const MasterWeights& where, Arguments& arguments, StandIns& stand_ins) {
  auto& [inputs, attributes, outputs] = arguments;
  if (where.input < 0 || !attributes[where.multi_precision]) return;
  const DenseTensor* skip = Given(inputs, where.skip_update);
  if (skip && *static_cast<const bool*>(skip->data())) return;
  for (int index = 0; index < inputs.Count(0); ++index) {
    const DenseTensor* master = Given(inputs, where.input, index);
    if (!master || !IsHalf(inputs.At(0, index)->dtype())) continue;
    DenseTensor* stepped = outputs.At(where.output, index);
    stand_ins.RoundInto(outputs.At(0, index), inputs.At(0, index)->dtype(), stepped);
    inputs.At(0, index) = master;
    outputs.At(0, index) = stepped;
    // Otherwise a kernel that supports master weights would step twice.
    attributes[where.multi_precision] = false;
  }
}

// The velocity is updated in place, so the wrong dtype would also be read.
void RestoreVelocityDtype(const HalfOp& op, Arguments& arguments) {
  if (!op.traits.has_half_velocity || arguments.attributes[op.traits.master.multi_precision]) return;
  for (int index = 0; index < arguments.outputs.Count(1); ++index) arguments.outputs.At(1, index)->set_type(op.dtype);
}

void ScaleGradient(double factor, const DenseTensor*& gradient, DenseTensor* scaled) {
  if (factor == 1 || !gradient->numel()) return;
  auto* values = static_cast<float*>(Cpu().Alloc(&scaled->Resize(gradient->dims()), DataType::FLOAT32));
  const float* given = gradient->data<float>();
  for (int64_t at = 0; at < gradient->numel(); ++at) values[at] = given[at] * float(factor);
  gradient = scaled;
}

// A correction reads the first input after the kernel has run, which may have been in place.
void KeepOverwrittenInput(Arguments& arguments, DenseTensor* copy) {
  const DenseTensor*& x = arguments.inputs.At(0);
  if (!x->numel() || !IsSameMemory(*x, *arguments.outputs.At(0))) return;
  std::copy_n(x->data<float>(), x->numel(), static_cast<float*>(Cpu().Alloc(&copy->Resize(x->dims()), DataType::FLOAT32)));
  x = copy;
}

}  // namespace

void RunInFp32(const HalfOp& op, Arguments& arguments, const std::function<void()>& run_fp32) {
  if (!op.refusal.empty()) Fail(op.refusal, common::ErrorCode::NOT_FOUND);
  RefuseMixedDtypes(op, arguments.inputs);
  ReadGradientLikeParameter(op, arguments.inputs);
  RestoreVelocityDtype(op, arguments);
  StandIns stand_ins(arguments.inputs.all.size() + arguments.outputs.all.size());
  StepMasterWeights(op.traits.master, arguments, stand_ins);
  for (auto& x : arguments.inputs.all) x = stand_ins.ForInput(x);
  DenseTensor scaled;
  if (const int at = op.traits.gradient_factor; at >= 0) ScaleGradient(arguments.attributes[at], arguments.inputs.At(1), &scaled);
  bool is_first = true;
  for (auto& out : arguments.outputs.all) {
    out = stand_ins.ForOutput(out, is_first || !op.traits.has_fp32_statistics ? op.dtype : DataType::FLOAT32);
    is_first = false;
  }
  StandingFor scope(op.dtype);
  DenseTensor original;
  if (op.traits.afterwards) KeepOverwrittenInput(arguments, &original);
  const auto compute = [&] { op.traits.formula ? op.traits.formula(arguments) : run_fp32(); };
  ComputeWithJitter(op.name, arguments, std::cref(compute));
  if (op.traits.afterwards) op.traits.afterwards(arguments);
  stand_ins.Finish();
}

}  // namespace cpu_half
