// The ways in which Paddle's GPU kernels differ from its fp32 CPU kernels with rounded results.
#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <vector>

#include "errors.h"
#include "half_call.h"

namespace cpu_half {
namespace {

const float* Values(const DenseTensor& x) { return x.numel() ? x.data<float>() : nullptr; }
float* Allocate(DenseTensor* out) { return static_cast<float*>(Cpu().Alloc(out, DataType::FLOAT32)); }
void RoundAsStored(float* values, int64_t count) { Round(values, StandingFor::Real(DataType::FLOAT32), count); }

// The CPU's kernel tests its inputs, and zeroes every tensor from the first overflow on.
void CheckFiniteAndUnscale(Arguments& arguments) {
  auto& [inputs, attributes, outputs] = arguments;
  const float inverse = 1 / *Values(*inputs.At(1));
  bool found = false;
  for (int index = 0; index < inputs.Count(0); ++index) {
    const int64_t count = inputs.At(0, index)->numel();
    const float* from = Values(*inputs.At(0, index));
    float* to = Allocate(outputs.At(0, index));
    for (int64_t at = 0; at < count; ++at) to[at] = from[at] * inverse;
    RoundAsStored(to, count);
    for (int64_t at = 0; at < count; ++at) found |= !std::isfinite(to[at]);
  }
  *static_cast<bool*>(Cpu().Alloc(outputs.At(1), DataType::BOOL)) = found;
}

// Each square is rounded to the half type; only their sum is kept wider.
void SquaredL2Norm(Arguments& arguments) {
  const DenseTensor& x = *arguments.inputs.At(0);
  std::vector<float> squares(Values(x), Values(x) + x.numel());
  for (float& value : squares) value *= value;
  RoundAsStored(squares.data(), squares.size());
  double sum = 0;
  for (float square : squares) sum += square;
  *Allocate(arguments.outputs.At(0)) = sum;
}

// Atomic additions in the half type, here in the order of the tokens.
void EmbeddingGrad(Arguments& arguments) {
  auto& [inputs, attributes, outputs] = arguments;
  const DenseTensor &ids = *inputs.At(0), &table = *inputs.At(1);
  const int64_t rows = table.dims()[0], width = table.dims()[1], padding = attributes[0];
  const float* upstream = Values(*inputs.At(2));
  float* gradient = Allocate(&outputs.At(0)->Resize(table.dims()));
  std::fill_n(gradient, rows * width, 0.f);
  for (int64_t token = 0; token < ids.numel(); ++token, upstream += width) {
    const int64_t row = IndexAt(ids, token);
    if (row == padding) continue;
    if (row < 0 || row >= rows) Fail("embedding_grad: the table has no row " + std::to_string(row));
    for (int64_t at = 0; at < width; ++at) gradient[row * width + at] += upstream[at];
    RoundAsStored(gradient + row * width, width);
  }
}

// The CPU's softmax clips each logit's distance from the largest at this. That also turns a NaN into
// a number.
constexpr float kClippedBelow = -64;

// The logits of one softmax.
struct Row {
  int64_t number, first, stride, classes;
  int64_t top = 0;          // the class of the largest logit
  bool is_spoilt = false;  // by a NaN or +inf, or by having only -inf

  int64_t At(int64_t index) const { return first + index * stride; }
};

// Calls `correct` for each row that the CPU's kernel has clipped.
template <typename Correct>
void ForClippedRows(const DenseTensor& logits, int axis, Correct correct) {
  const int rank = logits.dims().size();
  if (!logits.numel() || !rank) return;
  if (axis < 0) axis += rank;
  int64_t stride = 1;
  for (int dim = axis + 1; dim < rank; ++dim) stride *= logits.dims()[dim];
  const int64_t classes = logits.dims()[axis];
  const float* values = Values(logits);
  for (int64_t number = 0; number < logits.numel() / classes; ++number) {
    Row row = {number, number / stride * classes * stride + number % stride, stride, classes};
    float least = INFINITY, most = -INFINITY;
    for (int64_t index = 0; index < classes; ++index) {
      const float value = values[row.At(index)];
      row.is_spoilt |= !(value < INFINITY);
      least = std::min(least, value);
      if (value > most) most = value, row.top = index;
    }
    row.is_spoilt |= most == -INFINITY;
    if (row.is_spoilt || least - most < kClippedBelow) correct(row);
  }
}

// The clipped terms are too small to change the row's sum, so the largest logit's result is right.
void Unclip(const Row& row, const float* logits, bool is_log, float* results) {
  const float of_top = results[row.At(row.top)];
  for (int64_t index = 0; index < row.classes; ++index) {
    const float distance = logits[row.At(index)] - logits[row.At(row.top)];
    if (row.is_spoilt) results[row.At(index)] = NAN;
    else if (distance < kClippedBelow) results[row.At(index)] = is_log ? of_top + distance : of_top * std::exp(distance);
  }
}

template <bool kIsLog>
void UnclipSoftmax(Arguments& arguments) {
  const DenseTensor& logits = *arguments.inputs.At(0);
  ForClippedRows(logits, arguments.attributes[0],
                 [&](const Row& row) { Unclip(row, Values(logits), kIsLog, arguments.outputs.At(0)->data<float>()); });
}

void UnclipCrossEntropy(Arguments& arguments) {
  const auto& attributes = arguments.attributes;
  const int64_t is_soft = attributes[0], uses_softmax = attributes[1], ignored = attributes[3], axis = attributes[4];
  if (!uses_softmax) return;
  const DenseTensor &logits = *arguments.inputs.At(0), &labels = *arguments.inputs.At(1);
  ForClippedRows(logits, axis, [&](const Row& row) {
    const float* values = Values(logits);
    float& loss = arguments.outputs.At(1)->data<float>()[row.number];
    Unclip(row, values, false, arguments.outputs.At(0)->data<float>());
    const int64_t label = is_soft ? 0 : IndexAt(labels, row.number);
    if (!is_soft && label == ignored) return;
    if (row.is_spoilt) loss = NAN;
    for (int64_t index = 0; index < row.classes; ++index) {
      const float share = is_soft ? Values(labels)[row.At(index)] : index == label;
      const float distance = values[row.At(index)] - values[row.At(row.top)];
      if (share && distance < kClippedBelow) loss += share * (kClippedBelow - distance);
    }
  });
}

// cuDNN's running variance averages the unbiased variance, and the CPU's the biased one. So does
// Paddle's own CUDA kernel, which takes the large batches of inputs with two or three dims.
void UnbiasRunningVariance(Arguments& arguments) {
  auto& [inputs, attributes, outputs] = arguments;
  const float momentum = attributes[1], epsilon = attributes[2];
  const bool is_test = attributes[0], uses_global_statistics = attributes[4], has_trainable_statistics = attributes[5];
  const DenseTensor& x = *inputs.At(0);
  const int64_t channels = inputs.At(1)->numel(), count = channels ? x.numel() / channels : 0;
  if ((is_test && !has_trainable_statistics) || uses_global_statistics || count < 2) return;
  if ((x.dims().size() == 2 && x.dims()[0] >= 10240) || (x.dims().size() == 3 && x.dims()[0] >= 880801)) return;
  const float* inverse_deviations = Values(*outputs.At(4));
  for (int64_t channel = 0; channel < channels; ++channel) {
    const double variance = std::pow(double(inverse_deviations[channel]), -2) - epsilon;
    outputs.At(2)->data<float>()[channel] += (1 - momentum) * std::max(variance, 0.0) / (count - 1);
  }
}

const std::map<std::string, Formula> kAfterwards = {
    {"batch_norm", UnbiasRunningVariance},
    {"cross_entropy_with_softmax", UnclipCrossEntropy},
    {"log_softmax", UnclipSoftmax<true>},
    {"softmax", UnclipSoftmax<false>},
};

const std::map<std::string, Formula> kFormulas = {
    {"check_finite_and_unscale", CheckFiniteAndUnscale},
    {"embedding_grad", EmbeddingGrad},
    {"squared_l2_norm", SquaredL2Norm},
};

const std::map<std::string, MasterWeights> kMasterWeights = {
    {"adadelta", {5, 3, 2}},    {"adagrad", {4, 2, 1}},         {"adam", {8, 6, 5, 9}},
    {"adamax", {6, 3, 3}},      {"adamw", {8, 6, 8, 9}},        {"asgd", {6, 3, 0}},
    {"fused_adam", {8, 6, 6, 9}}, {"lamb", {7, 5, 5, 8}},       {"merged_adam", {8, 6, 3}},
    {"merged_momentum", {4, 2, 4}}, {"momentum", {4, 2, 4}},    {"nadam", {8, 6, 4}},
    {"radam", {8, 6, 3}},       {"rmsprop", {6, 4, 4}},         {"rprop", {4, 3, 0}},
    {"sgd", {3, 1, 0}},
};

// The gradient's index among the inputs. Adam, AdamW and Momentum accept an fp32 gradient for a
// half parameter. SGD does so only with Paddle's pull request 77321.
std::map<std::string, int> gradient_like_parameter = {
    {"adadelta", 1}, {"adagrad", 1}, {"adamax", 1},  {"asgd", 1},  {"lamb", 1},
    {"nadam", 1},    {"radam", 1},   {"rmsprop", 2}, {"rprop", 1}, {"sgd", 2},
};

// A CUDA kernel reads all its float inputs as one type, except the optimizers' and those that match
// these patterns. They take fp32 statistics or scales, or need an input only for its shape.
// einsum_grad reads the forward kernel's cache, which stays in fp32 here.
const char* const kMayMixDtypes[] = {
    "*abs_max*", "*fused*", "*interp*", "*momentum*", "*norm*", "*quant*", "*cumsum*_grad", "add", "add_*grad", "add_n", "arange*",
    "cross_entropy*", "einsum_grad", "expand_as*", "histogram", "l*space", "mean_grad", "reduce_as*", "searchsorted",
    "sum_grad", "update_loss_scaling",
};

bool MayMixDtypes(const std::string& op) {
  const auto matches = [&](const char* pattern) { return fnmatch(pattern, op.c_str(), 0) == 0; };
  return std::any_of(std::begin(kMayMixDtypes), std::end(kMayMixDtypes), matches);
}

// Paddle picks these kernels by one input, which can be fp32 beside half ones: a master gradient,
// or the loss of a bf16 cross-entropy.
const std::set<std::string> kMixHalfIntoFp32 = {"add", "add_n", "cross_entropy_with_softmax_grad"};

}  // namespace

Traits TraitsOf(const std::string& op) {
  Traits traits;
  if (kFormulas.count(op)) traits.formula = kFormulas.at(op);
  if (kAfterwards.count(op)) traits.afterwards = kAfterwards.at(op);
  if (gradient_like_parameter.count(op)) traits.gradient_like_parameter = gradient_like_parameter.at(op);
  if (kMasterWeights.count(op)) traits.master = kMasterWeights.at(op);
  if (kMasterWeights.count(op) || MayMixDtypes(op)) traits.inputs_of_one_dtype = 0;
  if (op == "check_finite_and_unscale") traits.inputs_of_one_dtype = 1;
  traits.has_half_velocity = op == "momentum" || op == "merged_momentum";
  if (op == "momentum") traits.gradient_factor = 5;
  traits.has_fp32_statistics = op.find("norm") != std::string::npos;
  traits.wraps_fp32 = kMixHalfIntoFp32.count(op) || traits.afterwards || op == "momentum" || op == "check_finite_and_unscale";
  return traits;
}

// Call before the kernels are installed.
extern "C" void cpu_half_accept_fp32_gradient(const char* op) { gradient_like_parameter.erase(op); }

}  // namespace cpu_half
