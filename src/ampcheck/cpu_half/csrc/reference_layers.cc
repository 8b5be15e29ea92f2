// RMS norm, a fused Linear and its gradients, and cross-entropy over split classes: CUDA only in Paddle.
#include <cmath>
#include <numeric>

#include "paddle/phi/common/reduce_type.h"
#include "reference.h"

namespace cpu_half::reference {
namespace {

int64_t Product(const std::vector<int64_t>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

void RmsNorm(const CPUContext& context, const DenseTensor& x, const Maybe& scale, const std::vector<int64_t>& shape,
             double epsilon, DenseTensor* out, DenseTensor* inverse_rms) {
  const int64_t width = Product(shape);
  Floats values = Read(x, x.dtype()), inverses(values.size() / width);
  const Floats scales = scale ? Read(*scale, x.dtype()) : Floats(width, 1);
  const Order columns = JitteredOrder(width, x.numel());
  for (int64_t row = 0; row < inverses.size(); ++row) {
    float* first = &values[row * width];
    inverses[row] = 1 / std::sqrt(Dot(first, first, columns) / width + float(epsilon));
    for (int64_t d = 0; d < width; ++d) first[d] *= inverses[row] * scales[d];
  }
  Write(context, values, x.dims(), x.dtype(), out);
  if (inverse_rms) Write(context, inverses, inverse_rms->dims(), DataType::FLOAT32, inverse_rms);
}

void RmsNormGrad(const CPUContext& context, const DenseTensor& x, const Maybe& scale, const DenseTensor& inverse_rms,
                 const DenseTensor& out_grad, const std::vector<int64_t>& shape, double, DenseTensor* x_grad,
                 DenseTensor* scale_grad) {
  const int64_t width = Product(shape);
  const Floats values = Read(x, x.dtype()), given = Read(out_grad, x.dtype()), inverses = Read(inverse_rms, DataType::FLOAT32);
  const Floats scales = scale ? Read(*scale, x.dtype()) : Floats(width, 1);
  Floats dx(values.size()), dscale(width);
  const Order columns = JitteredOrder(width, x.numel());
  for (int64_t row : JitteredOrder(values.size() / width, x.numel())) {
    const int64_t start = row * width;
    const float inverse = inverses[row];
    float along = 0;
    for (int64_t d : columns) along += given[start + d] * scales[d] * values[start + d] * inverse / width;
    for (int64_t d = 0; d < width; ++d) {
      dx[start + d] = inverse * (given[start + d] * scales[d] - along * values[start + d] * inverse);
      dscale[d] += given[start + d] * values[start + d] * inverse;
    }
  }
  Write(context, dx, x.dims(), x.dtype(), x_grad);
  if (scale) Write(context, dscale, scale->dims(), x.dtype(), scale_grad);
}

// RMS norm over the last dim, under the op's name before Paddle 3.3.1.
void RmsNormExt(const CPUContext& context, const DenseTensor& x, const DenseTensor& scale, float epsilon,
                DenseTensor* out, DenseTensor* inverse_rms) {
  inverse_rms->Resize({x.numel() / scale.numel()});  // shape inference leaves this open
  RmsNorm(context, x, scale, {scale.numel()}, epsilon, out, inverse_rms);
}

void RmsNormExtGrad(const CPUContext& context, const DenseTensor& x, const DenseTensor& scale,
                    const DenseTensor& inverse_rms, const DenseTensor& out_grad, float epsilon, DenseTensor* x_grad,
                    DenseTensor* scale_grad) {
  RmsNormGrad(context, x, scale, inverse_rms, out_grad, {scale.numel()}, epsilon, x_grad, scale_grad);
}

// Calls `visit` with the places in x, y and the output of each term of their matrix product.
template <typename Visit>
void ForEachTerm(const DenseTensor& x, const DenseTensor& y, bool trans_x, bool trans_y, const std::string& activation, Visit visit) {
  if (activation != "none") Fail("the reference fused_gemm_epilogue has no activation");
  const int64_t inner = y.dims()[trans_y], columns = y.dims()[!trans_y], rows = inner ? x.numel() / inner : 0;
  if (x.dims()[trans_x ? 0 : x.dims().size() - 1] != inner) Fail("the operands of fused_gemm_epilogue have different inner sizes");
  const Order inner_order = JitteredOrder(inner, x.numel()), column_order = JitteredOrder(columns, x.numel());
  for (int64_t m : JitteredOrder(rows, y.numel()))
    for (int64_t k : inner_order)
      for (int64_t n : column_order)
        visit(trans_x ? k * rows + m : m * inner + k, trans_y ? n * inner + k : k * columns + n, m * columns + n);
}

void FusedLinear(const CPUContext& context, const DenseTensor& x, const DenseTensor& y, const DenseTensor& bias, bool trans_x,
                 bool trans_y, const std::string& activation, DenseTensor* out, DenseTensor*) {
  const Floats left = Read(x, x.dtype()), right = Read(y, x.dtype()), biases = Read(bias, x.dtype());
  Floats sums(out->numel());
  ForEachTerm(x, y, trans_x, trans_y, activation, [&](int64_t i, int64_t j, int64_t at) { sums.at(at) += left[i] * right[j]; });
  for (size_t at = 0; at < sums.size(); ++at) sums[at] += biases.at(at % y.dims()[!trans_y]);
  Write(context, sums, out->dims(), x.dtype(), out);
}

void FusedLinearGrad(const CPUContext& context, const DenseTensor& x, const DenseTensor& y, const Maybe&, const DenseTensor& out_grad,
                     bool trans_x, bool trans_y, const std::string& activation, DenseTensor* x_grad, DenseTensor* y_grad,
                     DenseTensor* bias_grad) {
  const Floats left = Read(x, x.dtype()), right = Read(y, x.dtype()), given = Read(out_grad, x.dtype());
  Floats dx(left.size()), dy(right.size()), dbias(y.dims()[!trans_y]);
  ForEachTerm(x, y, trans_x, trans_y, activation, [&](int64_t i, int64_t j, int64_t at) {
    dx[i] += given.at(at) * right[j], dy[j] += given[at] * left[i];
  });
  for (int64_t at : JitteredOrder(given.size(), 0)) dbias[at % dbias.size()] += given[at];
  Write(context, dx, x.dims(), x.dtype(), x_grad);
  Write(context, dy, y.dims(), x.dtype(), y_grad);
  Write(context, dbias, {int64_t(dbias.size())}, x.dtype(), bias_grad);
}

// As on a GPU, a sum that is given is added to in place.
void Accumulate(const CPUContext& context, Floats part, const Maybe& sum, const phi::DDim& dims, DataType dtype, DenseTensor* out) {
  if (!out) return;
  if (sum) {
    const Floats before = Read(*sum, dtype);
    for (size_t at = 0; at < part.size(); ++at) part[at] += before.at(at);
    *out = *sum;
  }
  Write(context, part, dims, dtype, out);
}

void LinearGradAdd(const CPUContext& context, const DenseTensor& x, const DenseTensor& out_grad, const Maybe& weight_sum,
                   const Maybe& bias_sum, bool multi_precision, bool has_bias, DenseTensor* weight_grad, DenseTensor* bias_grad) {
  const int64_t inputs = x.dims()[x.dims().size() - 1], outputs = out_grad.dims()[out_grad.dims().size() - 1];
  const Floats values = Read(x, x.dtype()), given = Read(out_grad, x.dtype());
  Floats dweight(inputs * outputs), dbias(outputs);
  for (int64_t at : JitteredOrder(given.size(), inputs)) {
    dbias[at % outputs] += given[at];
    for (int64_t i = 0; i < inputs; ++i) dweight[i * outputs + at % outputs] += values[at / outputs * inputs + i] * given[at];
  }
  const DataType dtype = multi_precision ? DataType::FLOAT32 : x.dtype();
  Accumulate(context, dweight, weight_sum, {inputs, outputs}, dtype, weight_grad);
  Round(dbias.data(), dtype, outputs);  // a GPU sums the bias's part in a kernel of its own
  if (has_bias) Accumulate(context, dbias, bias_sum, {outputs}, dtype, bias_grad);
}

Floats OverRanks(const CPUContext& context, const Floats& values, phi::ReduceType reduction) {
  using AllReduce = void (*)(const phi::DeviceContext&, const DenseTensor&, int, DenseTensor*);
  DenseTensor own, all;
  Write(context, values, {int64_t(values.size())}, DataType::FLOAT32, &own);
  const phi::Kernel& kernel = phi::KernelFactory::Instance().SelectKernel("all_reduce", CpuKey(DataType::FLOAT32));
  kernel.GetVariadicKernelFn<AllReduce>()(context, own, int(reduction), &all);
  return Read(all, DataType::FLOAT32);
}

int64_t Label(const DenseTensor& labels, int64_t row) {
  return labels.dtype() == DataType::INT32 ? labels.data<int>()[row] : labels.data<int64_t>()[row];
}

// Rank r holds the classes from r * width on.
void SplitCrossEntropy(const CPUContext& context, const DenseTensor& logits, const DenseTensor& labels, int64_t ignored, int rank,
                       int, DenseTensor* softmax, DenseTensor* loss) {
  const int64_t width = logits.dims()[logits.dims().size() - 1], rows = logits.numel() / width;
  Floats values = Read(logits, logits.dtype()), tops(rows, -INFINITY), sums(rows), chosen(rows);
  for (int64_t at = 0; at < values.size(); ++at) tops[at / width] = std::max(tops[at / width], values[at]);
  tops = OverRanks(context, tops, phi::ReduceType::kRedMax);
  for (int64_t at : JitteredOrder(values.size(), width)) {
    const int64_t row = at / width;
    if (Label(labels, row) == rank * width + at % width) chosen[row] = values[at] - tops[row];
    sums[row] += values[at] = std::exp(values[at] - tops[row]);
  }
  chosen = OverRanks(context, chosen, phi::ReduceType::kRedSum), sums = OverRanks(context, sums, phi::ReduceType::kRedSum);
  for (int64_t at = 0; at < values.size(); ++at) values[at] /= sums[at / width];
  for (int64_t row = 0; row < rows; ++row) chosen[row] = Label(labels, row) == ignored ? 0 : std::log(sums[row]) - chosen[row];
  Write(context, values, logits.dims(), logits.dtype(), softmax);
  Write(context, chosen, labels.dims(), logits.dtype(), loss);
}

void SplitCrossEntropyGrad(const CPUContext& context, const DenseTensor& softmax, const DenseTensor& labels,
                           const DenseTensor& loss_grad, int64_t ignored, int rank, int, DenseTensor* logits_grad) {
  const int64_t width = softmax.dims()[softmax.dims().size() - 1];
  Floats values = Read(softmax, softmax.dtype());
  const Floats given = Read(loss_grad, softmax.dtype());
  for (int64_t at = 0; at < values.size(); ++at) {
    const int64_t label = Label(labels, at / width);
    values[at] = label == ignored ? 0 : (values[at] - (label == rank * width + at % width)) * given[at / width];
  }
  Write(context, values, softmax.dims(), softmax.dtype(), logits_grad);
}

}  // namespace

extern "C" void cpu_half_add_rms_norm_kernels() {
  Add<&RmsNorm>("rms_norm", kHalvesAndFp32);
  Add<&RmsNormGrad>("rms_norm_grad", kHalvesAndFp32);
}

extern "C" void cpu_half_add_older_rms_norm_kernels() {
  Add<&RmsNormExt>("fused_rms_norm_ext", kHalvesAndFp32);
  Add<&RmsNormExtGrad>("fused_rms_norm_ext_grad", kHalvesAndFp32);
}

extern "C" void cpu_half_add_linear_and_loss_kernels() {
  Add<&FusedLinear>("fused_gemm_epilogue", kHalvesAndFp32);
  Add<&FusedLinearGrad>("fused_gemm_epilogue_grad", kHalvesAndFp32);
  Add<&LinearGradAdd>("fused_linear_param_grad_add", kHalvesAndFp32);
  Add<&SplitCrossEntropy>("c_softmax_with_cross_entropy", {DataType::FLOAT16, DataType::FLOAT32});
  Add<&SplitCrossEntropyGrad>("c_softmax_with_cross_entropy_grad", {DataType::FLOAT16, DataType::FLOAT32});
}

}  // namespace cpu_half::reference
