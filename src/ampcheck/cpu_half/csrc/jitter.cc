// A sum gets another order by shuffling the op's inputs along some axes, and restoring its outputs.
// All axes of one length get the same shuffle, so those that the op pairs up still match.
#include "jitter.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <numeric>
#include <optional>
#include <random>

#include "overrides.h"
#include "paddle/phi/core/generator.h"

namespace cpu_half {
namespace {

constexpr size_t kAllocationUnit = 256;       // of Paddle's CUDA allocator
constexpr int64_t kWorkspaceBytes = 1 << 20;  // what cuBLASLt takes for a Linear with a bias

// SplitMix64's finalizer.
uint64_t Mix(uint64_t state, uint64_t value) {
  state += (value + 1) * 0x9e3779b97f4a7c15;
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
  state = (state ^ state >> 27) * 0x94d049bb133111eb;
  return state ^ state >> 31;
}

// One axis of a kernel's argument. Outputs are numbered apart from inputs.
struct Axis {
  bool is_output;
  int argument, index, rank;
};
using MayShuffle = bool (*)(const Axis&, const Arguments&);

bool AnyAxis(const Axis&, const Arguments&) { return true; }

bool HasChannelsLast(const Arguments& arguments) {
  return std::count(arguments.attributes.begin(), arguments.attributes.end(), kChannelsLast);
}

// The filter is the second argument, and has its two kinds of channels first.
bool BatchOrChannels(const Axis& axis, const Arguments& arguments) {
  return axis.index == 0 || axis.index == (HasChannelsLast(arguments) && axis.argument != 1 ? axis.rank - 1 : 1);
}

bool AllButChannels(const Axis& axis, const Arguments& arguments) {
  return axis.rank > 1 && axis.index != (HasChannelsLast(arguments) ? axis.rank - 1 : 1);
}

bool Spatial(const Axis& axis, const Arguments& arguments) {
  return axis.rank > 2 && axis.index > 0 && AllButChannels(axis, arguments);
}

// The inputs are the ids, the table and the output's gradient.
bool Tokens(const Axis& axis, const Arguments&) {
  return !axis.is_output && (axis.argument == 0 || (axis.argument == 2 && axis.index < axis.rank - 1));
}

// The inputs of the ops below are x, the indices, and the values that are added at the indices.
const phi::DDim& IndexDims(const Arguments& arguments) { return arguments.inputs.all[1]->dims(); }

// Whether `axis` is one of the two that pair each index with its values.
bool IsPaired(const Axis& axis, const Arguments& arguments, int of_indices, int of_values) {
  const phi::DDim &indices = IndexDims(arguments), &values = arguments.inputs.all[2]->dims();
  if (axis.is_output || !indices.size() || !values.size()) return false;
  if (of_indices < 0) of_indices += indices.size();
  if (of_values < 0) of_values += values.size();
  if (of_indices >= indices.size() || of_values >= values.size() || indices[of_indices] != values[of_values]) return false;
  return (axis.argument == 1 && axis.index == of_indices) || (axis.argument == 2 && axis.index == of_values);
}

bool SelectedRows(const Axis& axis, const Arguments& arguments) { return IsPaired(axis, arguments, 0, arguments.attributes[0]); }

bool AlongAxis(const Axis& axis, const Arguments& arguments) {
  return IsPaired(axis, arguments, arguments.attributes[0], arguments.attributes[0]);
}

bool AddedAlongAxis(const Axis& axis, const Arguments& arguments) {
  return arguments.attributes[1] == kAdds && AlongAxis(axis, arguments);
}

bool AddedRows(const Axis& axis, const Arguments& arguments) {
  const bool overwrites = arguments.attributes[0];
  return !overwrites && IsPaired(axis, arguments, 0, 0);
}

bool Columns(const Axis& axis, const Arguments& arguments) { return IsPaired(axis, arguments, 1, 1); }

// The last axis of the indices holds the coordinates of one point.
bool Points(const Axis& axis, const Arguments& arguments) {
  return axis.index < IndexDims(arguments).size() - 1 && IsPaired(axis, arguments, axis.index, axis.index);
}

constexpr const char* kNoFlag = "";

struct Reordering {
  MayShuffle may_shuffle = AnyAxis;
  const char* determinism_flag = nullptr;  // set if the CUDA kernel adds with atomics, unless this flag is on
};

const std::map<std::string, Reordering> kReorderings = [] {
  std::map<std::string, Reordering> table = {
      {"embedding_grad", {Tokens, "FLAGS_embedding_deterministic"}},
      {"gather_grad", {SelectedRows, kNoFlag}},
      {"gather_nd_grad", {Points, kNoFlag}},
      {"index_add", {SelectedRows, kCudnnDeterministic}},
      {"index_sample_grad", {Columns, kNoFlag}},
      {"index_select_grad", {SelectedRows, kCudnnDeterministic}},
      {"put_along_axis", {AddedAlongAxis, kNoFlag}},
      {"scatter", {AddedRows, kNoFlag}},
      {"scatter_nd_add", {Points, kNoFlag}},
      {"take_along_axis_grad", {AlongAxis, kNoFlag}},
  };
  for (const char* op : {"add_grad", "cross_entropy_with_softmax", "divide_grad", "dot", "expand_grad", "logsumexp", "mean",
                         "mean_all", "multiply_grad", "mv", "p_norm", "squared_l2_norm", "subtract_grad", "sum"})
    table[op] = {};
  for (std::string op : {"addmm", "bmm", "layer_norm", "linear_v2", "log_softmax", "matmul", "softmax"})
    table[op] = table[op + "_grad"] = {};
  table["batch_norm"] = table["batch_norm_grad"] = {AllButChannels};
  for (std::string op : {"group_norm", "instance_norm"}) table[op] = table[op + "_grad"] = {Spatial};
  for (std::string op : {"conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose", "depthwise_conv2d"}) {
    table[op] = {BatchOrChannels};
    table[op + "_grad"] = {BatchOrChannels, kCudnnDeterministic};
  }
  return table;
}();

uint64_t SaltOf(const Reordering& reordering, const Arguments& arguments) {
  uint64_t salt = 0;
  for (const DenseTensor* x : arguments.inputs.all) {
    for (int axis = 0; x && axis < x->dims().size(); ++axis) salt = Mix(salt, x->dims()[axis]);
  }
  return reordering.determinism_flag ? AtomicSalt(salt, reordering.determinism_flag) : salt;
}

class Shuffler {
 public:
  Shuffler(const std::string& op, const Arguments& arguments)
      : may_shuffle_(kReorderings.at(op).may_shuffle), arguments_(arguments), salt_(SaltOf(kReorderings.at(op), arguments)) {
    // A convolution's only number is its count of groups. Reversing the channels keeps each group together.
    for (double number : arguments.attributes) reverses_ |= may_shuffle_ == BatchOrChannels && number > 1;
    if (op.rfind("layer_norm", 0) == 0) matrix_ = common::flatten_to_2d(arguments.inputs.all[0]->dims(), arguments.attributes[1]);
  }

  // A tensor without a shuffled axis needs no copy, so a kernel can update it in place.
  bool Changes(const DenseTensor& x, bool is_output, int argument) const {
    for (int index = 0; index < x.dims().size(); ++index) {
      if (may_shuffle_({is_output, argument, index, x.dims().size()}, arguments_)) return true;
    }
    return may_shuffle_ == AnyAxis;
  }

  // Replaces each label by its class's place in the shuffled logits.
  void Relabel(int64_t classes, DenseTensor* labels) const {
    const std::vector<int64_t> order = OrderOf(classes, true);
    std::vector<int64_t> places(classes);
    for (int64_t place = 0; place < classes; ++place) places[order[place]] = place;
    const DenseTensor given = std::exchange(*labels, DenseTensor());
    auto* moved = static_cast<int64_t*>(Cpu().Alloc(&labels->Resize(given.dims()), DataType::INT64));
    for (int64_t at = 0; at < given.numel(); ++at) {
      const int64_t label = IndexAt(given, at);
      moved[at] = 0 <= label && label < classes ? places[label] : label;
    }
  }

  // Shuffles an input, or restores an output.
  void Copy(const DenseTensor& from, bool is_output, int argument, DenseTensor* to) const {
    const phi::DDim dims = !matrix_ ? from.dims() : from.numel() == common::product(*matrix_) ? *matrix_ : phi::DDim{from.numel()};
    std::vector<int64_t> places = {0};
    for (int index = 0; index < dims.size(); ++index) {
      const std::vector<int64_t> order = OrderOf(dims[index], may_shuffle_({is_output, argument, index, dims.size()}, arguments_));
      std::vector<int64_t> longer;
      longer.reserve(places.size() * order.size());
      for (int64_t outer : places) {
        for (int64_t inner : order) longer.push_back(outer * dims[index] + inner);
      }
      places = std::move(longer);
    }
    const size_t width = phi::SizeOf(from.dtype());
    const auto* source = static_cast<const char*>(from.data());
    auto* target = static_cast<char*>(Cpu().Alloc(&to->Resize(from.dims()), from.dtype()));
    for (int64_t at = 0; at < from.numel(); ++at)
      std::memcpy(target + (is_output ? places[at] : at) * width, source + (is_output ? at : places[at]) * width, width);
  }

 private:
  std::vector<int64_t> OrderOf(int64_t size, bool is_shuffled) const {
    if (is_shuffled && !reverses_) return JitteredOrder(size, salt_);
    std::vector<int64_t> order(size);
    std::iota(order.begin(), order.end(), 0);
    if (is_shuffled) std::reverse(order.begin(), order.end());
    return order;
  }

  const MayShuffle may_shuffle_;
  const Arguments& arguments_;
  const uint64_t salt_;
  bool reverses_ = false;
  std::optional<phi::DDim> matrix_;  // a layer norm's x as rows and columns, since its other tensors are flat
};

// Returns the number of classes if the op takes labels that index them, or else 0.
int64_t CountLabelledClasses(const std::string& op, const Arguments& arguments) {
  if (op != "cross_entropy_with_softmax" || /* soft_label */ arguments.attributes[0]) return 0;
  const phi::DDim& dims = arguments.inputs.all[0]->dims();
  return dims[(int(arguments.attributes[4]) + dims.size()) % dims.size()];
}

}  // namespace

std::vector<int64_t> JitteredOrder(int64_t size, uint64_t salt) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  const uint64_t seed = Mix(Mix(jitter, salt), size);
  for (int64_t at = size - 1; jitter && at > 0; --at) std::swap(order[at], order[Mix(seed, at) % (at + 1)]);
  return order;
}

uint64_t AtomicSalt(uint64_t salt, const char* determinism_flag) {
  // A CPU build does not know CUDA's flags, so they are read from the environment.
  const char* flag = std::getenv(determinism_flag);
  if (flag && *flag && !std::strchr("0fFnN", *flag)) return salt;
  static std::atomic<uint64_t> calls;
  const char* rank = std::getenv("PADDLE_TRAINER_ID");
  return Mix(Mix(salt, ++calls), rank ? std::atoi(rank) : 0);
}

bool IsJittered(const std::string& op) { return jitter && kReorderings.count(op); }

void ComputeWithJitter(const std::string& op, Arguments& arguments, const std::function<void()>& compute) {
  auto& inputs = arguments.inputs.all;
  auto& outputs = arguments.outputs.all;
  const auto is_unusual = [](const DenseTensor* x) { return x && x->initialized() && (!x->numel() || !x->meta().is_contiguous()); };
  if (!IsJittered(op) || std::any_of(inputs.begin(), inputs.end(), is_unusual)) return compute();
  const int64_t classes = CountLabelledClasses(op, arguments);
  if (classes && 0 <= arguments.attributes[3] && arguments.attributes[3] < classes) return compute();  // ignore_index cannot move
  DenseTensor workspace;
  if (op == "linear_v2") Cpu().Alloc(&workspace.Resize({kWorkspaceBytes}), DataType::UINT8);
  const Shuffler shuffler(op, arguments);
  const auto given_inputs = inputs;
  const auto given_outputs = outputs;
  std::list<DenseTensor> copies;
  for (size_t at = 0; at < inputs.size(); ++at) {
    if (!inputs[at] || !inputs[at]->initialized() || !shuffler.Changes(*inputs[at], false, at)) continue;
    shuffler.Copy(*inputs[at], false, at, &copies.emplace_back());
    inputs[at] = &copies.back();
  }
  if (classes) shuffler.Relabel(classes, &copies.back());
  for (size_t at = 0; at < outputs.size(); ++at) {
    if (!outputs[at] || !shuffler.Changes(*outputs[at], true, at)) continue;
    phi::DenseTensorMeta meta = outputs[at]->meta();
    meta.offset = 0;
    outputs[at] = &copies.emplace_back(std::shared_ptr<phi::Allocation>(), meta);
  }
  compute();
  for (size_t at = 0; at < outputs.size(); ++at) {
    if (outputs[at] == given_outputs[at] || !outputs[at]->has_allocation()) continue;
    if (outputs[at]->numel()) shuffler.Copy(*outputs[at], true, at, given_outputs[at]);
    else given_outputs[at]->ShareDataWith(*outputs[at]);
  }
  inputs = given_inputs;
  outputs = given_outputs;
}

// Call before the kernels are installed.
extern "C" void cpu_half_set_jitter(int seed) { jitter = seed; }

// StatAllocator::AllocateImpl, through which Paddle allocates and counts every tensor. It is
// virtual, so C++ gives its address only under another name.
phi::Allocation* AllocateCounted(void* allocator, size_t bytes) asm("_ZN6paddle6memory10allocation13StatAllocator12AllocateImplEm");
phi::Allocation* AllocateCounted(void* allocator, size_t bytes) {
  static const auto original = Original(&AllocateCounted);
  return original(allocator, jitter ? (bytes + kAllocationUnit - 1) / kAllocationUnit * kAllocationUnit : bytes);
}

}  // namespace cpu_half

// The stream changes, and the seed that the generator reports does not.
void phi::Generator::SetCurrentSeed(uint64_t seed) {
  using namespace cpu_half;
  static const auto original = reinterpret_cast<void (*)(Generator*, uint64_t)>(OriginalAt(AddressOf(&Generator::SetCurrentSeed)));
  original(this, seed);
  if (jitter) GetCPUEngine()->seed(Mix(jitter, seed));
}

static const cpu_half::Override seeding("Generator::SetCurrentSeed", &phi::Generator::SetCurrentSeed);
