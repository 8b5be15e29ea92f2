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

// The filter is the second argument, and has its two kinds of channels first.
bool BatchOrChannels(const Axis& axis, const Arguments& arguments) {
  const bool has_channels_last = std::count(arguments.attributes.begin(), arguments.attributes.end(), kChannelsLast);
  return axis.index == 0 || axis.index == (has_channels_last && axis.argument != 1 ? axis.rank - 1 : 1);
}

// The inputs are the ids, the table and the output's gradient.
bool Tokens(const Axis& axis, const Arguments&) {
  return !axis.is_output && (axis.argument == 0 || (axis.argument == 2 && axis.index < axis.rank - 1));
}

// The inputs are x, the indices and the output's gradient.
bool SelectedRows(const Axis& axis, const Arguments& arguments) {
  const int selected = (int(arguments.attributes[0]) + axis.rank) % axis.rank;
  return !axis.is_output && (axis.argument == 1 || (axis.argument == 2 && axis.index == selected));
}

struct Reordering {
  MayShuffle may_shuffle = AnyAxis;
  const char* determinism_flag = nullptr;  // without it the CUDA kernel adds with atomics
};

const std::map<std::string, Reordering> kReorderings = [] {
  std::map<std::string, Reordering> table = {
      {"embedding_grad", {Tokens, "FLAGS_embedding_deterministic"}},
      {"index_select_grad", {SelectedRows, "FLAGS_cudnn_deterministic"}},
  };
  for (const char* op : {"add_grad", "addmm", "addmm_grad", "bmm", "bmm_grad", "divide_grad", "dot", "linear_v2",
                         "linear_v2_grad", "log_softmax", "log_softmax_grad", "matmul", "matmul_grad", "mean",
                         "mean_all", "multiply_grad", "mv", "p_norm", "softmax", "softmax_grad", "subtract_grad", "sum"})
    table[op] = {};
  for (std::string op : {"conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose", "depthwise_conv2d"}) {
    table[op] = {BatchOrChannels};
    table[op + "_grad"] = {BatchOrChannels, "FLAGS_cudnn_deterministic"};
  }
  return table;
}();

// A CPU build does not know CUDA's flags, so they are read from the environment.
bool IsOn(const char* flag) {
  const char* value = std::getenv(flag);
  return value && *value && !std::strchr("0fFnN", *value);
}

uint64_t SaltOf(const Reordering& reordering, const Arguments& arguments) {
  uint64_t salt = 0;
  for (const DenseTensor* x : arguments.inputs.all) {
    for (int axis = 0; x && axis < x->dims().size(); ++axis) salt = Mix(salt, x->dims()[axis]);
  }
  if (!reordering.determinism_flag || IsOn(reordering.determinism_flag)) return salt;
  static std::atomic<uint64_t> calls;
  const char* rank = std::getenv("PADDLE_TRAINER_ID");
  return Mix(Mix(salt, ++calls), rank ? std::atoi(rank) : 0);
}

class Shuffler {
 public:
  Shuffler(const Reordering& reordering, const Arguments& arguments)
      : may_shuffle_(reordering.may_shuffle), arguments_(arguments), salt_(SaltOf(reordering, arguments)) {
    // A convolution's only number is its count of groups. Reversing the channels keeps each group together.
    for (double number : arguments.attributes) reverses_ |= may_shuffle_ == BatchOrChannels && number > 1;
  }

  // Shuffles an input, or restores an output.
  void Copy(const DenseTensor& from, bool is_output, int argument, DenseTensor* to) const {
    const phi::DDim dims = from.dims();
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
    auto* target = static_cast<char*>(Cpu().Alloc(&to->Resize(dims), from.dtype()));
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
};

}  // namespace

std::vector<int64_t> JitteredOrder(int64_t size, uint64_t salt) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  const uint64_t seed = Mix(Mix(jitter, salt), size);
  for (int64_t at = size - 1; jitter && at > 0; --at) std::swap(order[at], order[Mix(seed, at) % (at + 1)]);
  return order;
}

bool IsJittered(const std::string& op) { return jitter && kReorderings.count(op); }

void ComputeWithJitter(const std::string& op, Arguments& arguments, const std::function<void()>& compute) {
  auto& inputs = arguments.inputs.all;
  auto& outputs = arguments.outputs.all;
  const auto is_unusual = [](const DenseTensor* x) { return x && x->initialized() && (!x->numel() || !x->meta().is_contiguous()); };
  if (!IsJittered(op) || std::any_of(inputs.begin(), inputs.end(), is_unusual)) return compute();
  DenseTensor workspace;
  if (op == "linear_v2") Cpu().Alloc(&workspace.Resize({kWorkspaceBytes}), DataType::UINT8);
  const Shuffler shuffler(kReorderings.at(op), arguments);
  const auto given_inputs = inputs;
  const auto given_outputs = outputs;
  std::list<DenseTensor> copies;
  for (size_t at = 0; at < inputs.size(); ++at) {
    if (!inputs[at] || !inputs[at]->initialized()) continue;
    shuffler.Copy(*inputs[at], false, at, &copies.emplace_back());
    inputs[at] = &copies.back();
  }
  for (DenseTensor*& out : outputs) {
    if (!out) continue;
    phi::DenseTensorMeta meta = out->meta();
    meta.offset = 0;
    out = &copies.emplace_back(std::shared_ptr<phi::Allocation>(), meta);
  }
  compute();
  for (size_t at = 0; at < outputs.size(); ++at) {
    if (!outputs[at] || !outputs[at]->has_allocation()) continue;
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
