// Gives every op that has an fp32 CPU kernel an fp16 and a bf16 one.
#include <ffi.h>

#include <deque>
#include <list>
#include <map>
#include <set>
#include <stdexcept>

#include "half_call.h"
#include "jitter.h"
#include "parts.h"

namespace cpu_half {
namespace {

// The wheel's own half kernels are kept only for these ops, which do no arithmetic. Its other half
// kernels accumulate in half or truncate. Some of these ops share memory or count bytes, and would
// not work on a copy.
const std::set<std::string> kOnlyMoveData = {
    "all_gather", "assign", "assign_raw", "broadcast", "check_model_nan_inf", "check_numerics", "concat",
    "concat_grad", "contiguous", "data", "empty", "empty_like", "expand", "feed", "fetch", "flatten",
    "flatten_grad", "flatten_with_xshape", "index_elementwise_get", "index_elementwise_get_grad",
    "index_elementwise_put", "index_elementwise_put_grad", "index_elementwise_put_with_tensor",
    "index_elementwise_put_with_tensor_grad", "load_combine", "memcpy", "memcpy_d2h", "memcpy_d2h_multi_io",
    "memcpy_h2d", "numel", "onednn_to_paddle_layout", "print_kernel", "reshape", "reshape_double_grad",
    "reshape_grad", "reshape_with_xshape", "save", "save_combine_tensor", "set", "set_value_with_tensor",
    "shadow_feed", "shadow_feed_tensors", "shape64", "share_buffer", "slice", "slice_grad", "split",
    "split_with_num", "squeeze", "squeeze_grad", "squeeze_with_xshape", "stack", "stack_grad", "strided_copy",
    "strided_slice", "strided_slice_raw", "transfer_layout", "transpose", "transpose_grad", "unbind",
    "unsqueeze", "unsqueeze_grad", "unsqueeze_with_xshape", "view_shape", "view_slice"};

// The fp32 kernels of these ops read no values, so they also work on half tensors.
const std::set<std::string> kIgnoreDtype = {"check_memory_continue", "coalesce_tensor", "depend", "is_empty", "nop",
                                            "shadow_output", "shape", "share_data"};

// These ops must get half kernels. If one does not, Paddle's registry has changed.
const std::set<std::string> kEssential = {"adamw", "add", "check_finite_and_unscale", "matmul", "matmul_grad"};

// The errors of the half kernels that CUDA lacks, by op and dtype.
std::map<std::pair<std::string, std::string>, std::string> refusals;

bool IsInteger(DataType dtype) { return dtype == DataType::INT32 || dtype == DataType::INT64; }

// An attribute as a number in Arguments::attributes.
struct AsNumber {
  double operator()(const std::string& text) const { return text == "NHWC" || text == "NDHWC" ? kChannelsLast : text == "add" ? kAdds : 0; }
  double operator()(const phi::Scalar& scalar) const { return IsInteger(scalar.dtype()) ? scalar.to<int64_t>() : 0; }
  double operator()(const phi::TensorRef& held) const {
    const DenseTensor& x = *held.Get();
    return x.initialized() && x.numel() == 1 && IsInteger(x.dtype()) ? IndexAt(x, 0) : 0;
  }
  template <typename T>
  double operator()(const T& value) const {
    if constexpr (std::is_arithmetic_v<T>) return value;
    return 0;
  }
};

using Many = std::vector<const DenseTensor*>;
enum class Kind { kOne, kOptional, kMany, kOptionalMany, kOther };

Kind KindOf(const phi::TensorArgDef& argument) {
  const std::type_index& type = argument.type_index;
  if (type == typeid(DenseTensor) || type == typeid(DenseTensor*)) return Kind::kOne;
  if (type == typeid(paddle::optional<DenseTensor>)) return Kind::kOptional;
  if (type == typeid(Many) || type == typeid(std::vector<DenseTensor*>)) return Kind::kMany;
  return type == typeid(paddle::optional<Many>) ? Kind::kOptionalMany : Kind::kOther;
}

ffi_type* TypeOf(phi::AttributeType type) {
  using Type = phi::AttributeType;
  switch (type) {
    case Type::BOOL: return &ffi_type_uint8;
    case Type::INT32: case Type::DATA_TYPE: case Type::DATA_LAYOUT: return &ffi_type_sint32;
    case Type::INT64: return &ffi_type_sint64;
    case Type::FLOAT32: return &ffi_type_float;
    case Type::FLOAT64: return &ffi_type_double;
    default: return &ffi_type_pointer;
  }
}

bool CanWrap(const phi::Kernel& kernel) {
  if (kernel.GetKernelRegisteredType() != phi::KernelRegisteredType::FUNCTION) return false;
  const phi::KernelArgsDef& def = kernel.args_def();
  for (const auto& input : def.input_defs()) {
    if (KindOf(input) == Kind::kOther) return false;
  }
  for (const auto& output : def.output_defs()) {
    if (KindOf(output) == Kind::kOther) return false;
  }
  for (const auto& attribute : def.attribute_defs()) {
    if (attribute.type_index == phi::AttributeType::PLACE) return false;  // passed by value
  }
  return true;
}

// Both of Paddle's ways to call a kernel, each turned into Arguments and back.
class Wrapper {
 public:
  Wrapper(HalfOp op, const phi::Kernel& fp32) : op_(std::move(op)), fp32_(fp32) {
    const phi::KernelArgsDef& def = fp32.args_def();
    for (const auto& input : def.input_defs()) inputs_.push_back(KindOf(input));
    for (const auto& attribute : def.attribute_defs()) attributes_.push_back(attribute.type_index);
    for (const auto& output : def.output_defs()) outputs_.push_back(KindOf(output));
    CheckTraits();

    // The typed function takes the context, the inputs, the attributes and the outputs, in that order.
    types_.assign(1 + inputs_.size(), &ffi_type_pointer);
    for (auto type : attributes_) types_.push_back(TypeOf(type));
    types_.insert(types_.end(), outputs_.size(), &ffi_type_pointer);
    const auto entry = [](ffi_cif*, void*, void** values, void* self) { static_cast<Wrapper*>(self)->CallTyped(values); };
    auto* closure = static_cast<ffi_closure*>(ffi_closure_alloc(sizeof(ffi_closure), &typed));
    if (!closure || ffi_prep_cif(&signature_, FFI_DEFAULT_ABI, types_.size(), &ffi_type_void, types_.data()) != FFI_OK ||
        ffi_prep_closure_loc(closure, &signature_, entry, this, typed) != FFI_OK) {
      throw std::runtime_error("libffi cannot make a function for " + op_.name);
    }
  }

  void CallBoxed(phi::KernelContext* context) const {
    Arguments arguments;
    for (size_t input = 0; input < inputs_.size(); ++input) {
      for (auto [at, end] = context->InputRangeAt(input); at < end; ++at)
        arguments.inputs.all.push_back(static_cast<const DenseTensor*>(context->MutableInputAt(at)));
      arguments.inputs.EndArgument();
    }
    for (size_t output = 0; output < outputs_.size(); ++output) {
      for (auto [at, end] = context->OutputRangeAt(output); at < end; ++at)
        arguments.outputs.all.push_back(context->MutableOutputAt<DenseTensor>(at));
      arguments.outputs.EndArgument();
    }
    for (size_t at = 0; at < context->AttrsSize(); ++at) arguments.attributes.push_back(paddle::visit(AsNumber(), context->AttrAt(at)));
    RunInFp32(op_, arguments, [&] {
      auto& [inputs, attributes, outputs] = arguments;
      phi::KernelContext wide(const_cast<phi::CPUContext*>(&context->GetDeviceContext<phi::CPUContext>()));
      for (size_t at = 0; at < inputs_.size(); ++at)
        wide.EmplaceBackInputs({inputs.all.begin() + inputs.Start(at), inputs.all.begin() + inputs.ends[at]});
      for (size_t at = 0; at < outputs_.size(); ++at)
        wide.EmplaceBackOutputs({outputs.all.begin() + outputs.Start(at), outputs.all.begin() + outputs.ends[at]});
      for (size_t at = 0; at < attributes.size(); ++at) {
        phi::Attribute attribute = context->AttrAt(at);
        if (auto* flag = paddle::get_if<bool>(&attribute)) *flag = attributes[at];
        if (auto* dtype = paddle::get_if<DataType>(&attribute); dtype && IsHalf(*dtype)) *dtype = DataType::FLOAT32;
        wide.EmplaceBackAttr(std::move(attribute));
      }
      fp32_(&wide);
    });
  }

  void* typed = nullptr;

 private:
  template <typename T>
  static T*& Pointer(void* value) { return *static_cast<T**>(value); }

  void CallTyped(void** values) {
    Arguments arguments;
    void** value = values + 1;
    for (Kind kind : inputs_) {
      auto& all = arguments.inputs.all;
      const Many* many = kind == Kind::kMany           ? Pointer<Many>(*value)
                         : kind == Kind::kOptionalMany ? Pointer<paddle::optional<Many>>(*value)->get_ptr()
                                                       : nullptr;
      if (many) all.append(many->begin(), many->end());
      if (kind == Kind::kOne) all.push_back(Pointer<DenseTensor>(*value));
      if (kind == Kind::kOptional) all.push_back(Pointer<paddle::optional<DenseTensor>>(*value)->get_ptr());
      arguments.inputs.EndArgument();
      ++value;
    }
    for (auto type : attributes_) {
      using Type = phi::AttributeType;
      arguments.attributes.push_back(type == Type::BOOL    ? *static_cast<bool*>(*value)
                                     : type == Type::INT64 ? *static_cast<int64_t*>(*value)
                                     : type == Type::INT32 ? *static_cast<int32_t*>(*value)
                                     : type == Type::FLOAT32 ? double(*static_cast<float*>(*value))
                                     : type == Type::STRING  ? AsNumber()(*Pointer<std::string>(*value))
                                     : type == Type::SCALAR  ? AsNumber()(*Pointer<phi::Scalar>(*value))
                                                             : 0);
      ++value;
    }
    for (Kind kind : outputs_) {
      if (kind == Kind::kOne) arguments.outputs.all.push_back(Pointer<DenseTensor>(*value));
      else for (auto* out : *Pointer<std::vector<DenseTensor*>>(*value)) arguments.outputs.all.push_back(out);
      arguments.outputs.EndArgument();
      ++value;
    }
    const auto run_fp32 = [&] { CallFp32(arguments, values); };
    RunInFp32(op_, arguments, std::cref(run_fp32));
  }

  void CallFp32(Arguments& arguments, void** values) {
    auto& [inputs, attributes, outputs] = arguments;
    std::list<paddle::optional<DenseTensor>> optionals;
    std::list<paddle::optional<Many>> lists;
    std::list<std::vector<DenseTensor*>> output_lists;
    void** value = values + 1;
    for (size_t at = 0; at < inputs_.size(); ++at, ++value) {
      auto*& slot = Pointer<const void>(*value);
      if (inputs_[at] == Kind::kOne) {
        slot = inputs.At(at);
      } else if (inputs_[at] == Kind::kOptional) {
        const DenseTensor* given = Pointer<paddle::optional<DenseTensor>>(*value)->get_ptr();
        if (inputs.At(at) != given) slot = &optionals.emplace_back(*inputs.At(at));
      } else if (inputs.Count(at)) {
        auto& list = lists.emplace_back(Many(&inputs.At(at), &inputs.At(at) + inputs.Count(at)));
        slot = inputs_[at] == Kind::kMany ? static_cast<void*>(list.get_ptr()) : &list;
      }
    }
    for (size_t at = 0; at < attributes_.size(); ++at, ++value) {
      auto* dtype = static_cast<DataType*>(*value);
      if (attributes_[at] == phi::AttributeType::BOOL) *static_cast<bool*>(*value) = attributes[at];
      if (attributes_[at] == phi::AttributeType::DATA_TYPE && IsHalf(*dtype)) *dtype = DataType::FLOAT32;
    }
    for (size_t at = 0; at < outputs_.size(); ++at, ++value) {
      auto*& slot = Pointer<void>(*value);
      if (outputs_[at] == Kind::kOne) slot = outputs.At(at);
      else if (outputs.Count(at)) slot = &output_lists.emplace_back(&outputs.At(at), &outputs.At(at) + outputs.Count(at));
    }
    ffi_call(&signature_, fp32_.GetVariadicKernelFn<void (*)()>(), nullptr, values);
  }

  // Traits refers to arguments by position, so check that this Paddle has not moved them.
  void CheckTraits() const {
    const auto is_optional = [&](size_t at) {
      return at < inputs_.size() && (inputs_[at] == Kind::kOptional || inputs_[at] == Kind::kOptionalMany);
    };
    const MasterWeights& master = op_.traits.master;
    const bool has_master = is_optional(master.input) && size_t(master.output) + 1 == outputs_.size() &&
                            size_t(master.multi_precision) < attributes_.size() &&
                            attributes_[master.multi_precision] == phi::AttributeType::BOOL &&
                            (master.skip_update < 0 || is_optional(master.skip_update));
    const int factor = op_.traits.gradient_factor;
    const bool has_factor = size_t(factor) < attributes_.size() && attributes_[factor] == phi::AttributeType::FLOAT32;
    if ((master.input >= 0 && !has_master) || (factor >= 0 && !has_factor))
      throw std::runtime_error("the arguments of the kernel " + op_.name + " have changed");
  }

  const HalfOp op_;
  const phi::Kernel fp32_;
  std::vector<Kind> inputs_, outputs_;
  std::vector<phi::AttributeType> attributes_;
  std::vector<ffi_type*> types_;
  ffi_cif signature_;
};

void Wrap(HalfOp op, const phi::Kernel& fp32) {
  static auto& wrappers = *new std::deque<Wrapper>;
  Wrapper* wrapper = &wrappers.emplace_back(op, fp32);
  Register(op.name, op.dtype, [wrapper](phi::KernelContext* context) { wrapper->CallBoxed(context); }, wrapper->typed);
}

}  // namespace

void Register(const std::string& op, DataType dtype, phi::KernelFn boxed, void* typed) {
  auto& kernels = phi::KernelFactory::Instance().kernels();
  const auto found = kernels.find(op);
  if (found == kernels.end() || !found->second.count(CpuKey(DataType::FLOAT32)))
    throw std::runtime_error("this Paddle has no fp32 CPU kernel " + op);
  phi::Kernel kernel(std::move(boxed), typed);
  phi::KernelArgsDef& def = *kernel.mutable_args_def() = found->second[CpuKey(DataType::FLOAT32)].args_def();
  if (dtype != DataType::FLOAT32) {
    for (auto& input : def.input_defs()) {
      if (input.dtype == DataType::FLOAT32) input.dtype = dtype;
    }
    // Shape inference then decides, which keeps master weights and statistics in fp32.
    for (auto& output : def.output_defs()) {
      if (output.dtype == DataType::FLOAT32) output.dtype = DataType::UNDEFINED;
    }
  }
  found->second[CpuKey(dtype)] = kernel;
}

void InstallHalfKernels() {
  std::set<std::string> missing = kEssential;
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    const auto found = kernels.find(CpuKey(DataType::FLOAT32));
    if (found == kernels.end() || !CanWrap(found->second) || name == "cast") continue;
    const phi::Kernel fp32 = found->second;
    const Traits traits = TraitsOf(name);
    for (DataType half : {DataType::FLOAT16, DataType::BFLOAT16}) {
      // A CUDA build falls back to the wheel's CPU kernel, if there is one.
      const auto refusal = refusals.find({name, phi::DataTypeToString(half)});
      if (refusal != refusals.end() && !kernels.count(CpuKey(half))) Wrap({name, half, traits, refusal->second}, fp32);
      else if (kIgnoreDtype.count(name)) Register(name, half, fp32, fp32.GetVariadicKernelFn<void*>());
      else if (!kOnlyMoveData.count(name) || !kernels.count(CpuKey(half))) Wrap({name, half, traits}, fp32);
    }
    if (traits.wraps_fp32 || IsJittered(name)) Wrap({name, DataType::FLOAT32, traits}, fp32);
    missing.erase(name);
  }
  if (!missing.empty()) throw std::runtime_error("the kernel " + *missing.begin() + " cannot be wrapped");
}

// Call before the kernels are installed.
extern "C" void cpu_half_refuse_kernel(const char* op, const char* dtype, const char* message) { refusals[{op, dtype}] = message; }

}  // namespace cpu_half
