// The ways in which Paddle's GPU kernels differ from its fp32 CPU kernels with rounded results.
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

int64_t IndexAt(const DenseTensor& indices, int64_t at) {
  switch (indices.dtype()) {
    case DataType::INT64: return indices.data<int64_t>()[at];
    case DataType::INT32: return indices.data<int32_t>()[at];
    case DataType::INT16: return indices.data<int16_t>()[at];
    case DataType::INT8: return indices.data<int8_t>()[at];
    default: return indices.data<uint8_t>()[at];
  }
}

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

// The CPU's softmax clips each logit's distance from the largest, which turns a NaN into a number.
// This makes such a row NaN, and calls `also` with the row's index among all rows.
template <typename Also>
void SpreadNan(const DenseTensor& logits, int axis, DenseTensor* softmax, Also also) {
  const int rank = logits.dims().size();
  if (!logits.numel() || !rank) return;
  if (axis < 0) axis += rank;
  int64_t stride = 1;
  for (int dim = axis + 1; dim < rank; ++dim) stride *= logits.dims()[dim];
  const int64_t classes = logits.dims()[axis];
  const float* values = Values(logits);
  for (int64_t row = 0; row < logits.numel() / classes; ++row) {
    const int64_t first = row / stride * classes * stride + row % stride;
    bool has_finite = false, is_spoilt = false;
    for (int64_t at = 0; at < classes; ++at) {
      const float value = values[first + at * stride];
      has_finite |= value > -INFINITY;
      is_spoilt |= !(value < INFINITY);
    }
    if (has_finite && !is_spoilt) continue;
    for (int64_t at = 0; at < classes; ++at) softmax->data<float>()[first + at * stride] = NAN;
    also(row);
  }
}

void NanInSoftmax(Arguments& arguments) {
  SpreadNan(*arguments.inputs.At(0), arguments.attributes[0], arguments.outputs.At(0), [](int64_t) {});
}

void NanInCrossEntropy(Arguments& arguments) {
  const auto& attributes = arguments.attributes;
  const int64_t is_soft = attributes[0], uses_softmax = attributes[1], ignored = attributes[3], axis = attributes[4];
  if (!uses_softmax) return;
  const DenseTensor& labels = *arguments.inputs.At(1);
  SpreadNan(*arguments.inputs.At(0), axis, arguments.outputs.At(0), [&](int64_t row) {
    if (is_soft || IndexAt(labels, row) != ignored) arguments.outputs.At(1)->data<float>()[row] = NAN;
  });
}

const std::map<std::string, Formula> kAfterwards = {
    {"cross_entropy_with_softmax", NanInCrossEntropy},
    {"softmax", NanInSoftmax},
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

const std::map<std::string, int> kInputsOfOneDtype = {
    {"addmm", 3},       {"baddbmm", 3},         {"bmm", 2},          {"bmm_grad", 3},
    {"check_finite_and_unscale", 1},            {"conv2d", 2},       {"conv2d_grad", 3},
    {"conv2d_transpose", 2},                    {"conv3d", 2},       {"conv3d_grad", 3},
    {"conv3d_transpose", 2},                    {"depthwise_conv2d", 2},
    {"depthwise_conv2d_grad", 3},               {"dot", 2},          {"einsum", 1},
    {"linear_v2", 3},   {"linear_v2_grad", 4},  {"matmul", 2},       {"matmul_grad", 3},
    {"mv", 2},
};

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
  if (kInputsOfOneDtype.count(op)) traits.inputs_of_one_dtype = kInputsOfOneDtype.at(op);
  traits.has_half_velocity = op == "momentum" || op == "merged_momentum";
  if (op == "momentum") traits.gradient_factor = 5;
  traits.has_fp32_statistics = op.find("norm") != std::string::npos;
  traits.mixes_half_into_fp32 = kMixHalfIntoFp32.count(op);
  return traits;
}

// Call before the kernels are installed.
extern "C" void cpu_half_accept_fp32_gradient(const char* op) { gradient_like_parameter.erase(op); }

}  // namespace cpu_half
