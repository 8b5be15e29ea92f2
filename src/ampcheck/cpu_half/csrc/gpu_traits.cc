// What Paddle's GPU kernels do that its fp32 CPU kernels, rounded, would not.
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
    const int64_t row = ids.dtype() == DataType::INT64   ? ids.data<int64_t>()[token]
                        : ids.dtype() == DataType::INT32 ? ids.data<int32_t>()[token]
                                                         : ids.data<int16_t>()[token];
    if (row == padding) continue;
    if (row < 0 || row >= rows) Fail("embedding_grad: the table has no row " + std::to_string(row));
    for (int64_t at = 0; at < width; ++at) gradient[row * width + at] += upstream[at];
    RoundAsStored(gradient + row * width, width);
  }
}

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
  if (kMasterWeights.count(op)) traits.master = kMasterWeights.at(op);
  if (kInputsOfOneDtype.count(op)) traits.inputs_of_one_dtype = kInputsOfOneDtype.at(op);
  traits.has_fp32_statistics = op.find("norm") != std::string::npos;
  traits.mixes_half_into_fp32 = kMixHalfIntoFp32.count(op);
  return traits;
}

}  // namespace cpu_half
