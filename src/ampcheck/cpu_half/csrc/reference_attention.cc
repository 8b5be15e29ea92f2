// Flash attention and rotary positions, for which Paddle has CUDA kernels only.
#include <cmath>

#include "reference.h"

namespace cpu_half::reference {
namespace {

// Tensors are [batch, sequence, heads, width]. Several query heads may share a key head.
class Attention {
 public:
  Attention(const DenseTensor& query, const DenseTensor& key, const DenseTensor& value, const Maybe& mask, float dropout,
            bool causal)
      : dtype(query.dtype()), q(Read(query, dtype)), k(Read(key, dtype)), v(Read(value, dtype)), causal_(causal) {
    if (query.dims().size() != 4 || key.dims() != value.dims()) Fail("flash_attn needs 4 dims, and keys shaped like values");
    batch = query.dims()[0], queries = query.dims()[1], heads = query.dims()[2], width = query.dims()[3];
    keys = key.dims()[1], key_heads_ = key.dims()[2], scale = 1 / std::sqrt(float(width));
    columns_ = JitteredOrder(width, q.size());
    padded = (queries + 127) / 128 * 128;
    if (width % 8 || width > 256) Fail("flash_attn needs heads whose width is a multiple of 8, up to 256");
    if (heads % key_heads_) Fail("flash_attn needs key heads that divide the query heads");
    if (dropout > 0) Fail("flash_attn with dropout needs a GPU");
    if (!mask) return;
    if (causal) Fail("flash_attn takes a mask or causal=True, not both");
    mask_ = Read(*mask, dtype), mask_dims_ = mask->dims();
  }

  int64_t Query(int64_t b, int64_t h, int64_t i) const { return ((b * queries + i) * heads + h) * width; }
  int64_t Key(int64_t b, int64_t h, int64_t j) const { return ((b * keys + j) * key_heads_ + h / (heads / key_heads_)) * width; }
  int64_t Statistic(int64_t b, int64_t h, int64_t i) const { return (b * heads + h) * padded + i; }
  float Dot(const float* x, const float* y) const { return reference::Dot(x, y, columns_); }

  // Scores the keys that query i can see. A causal mask aligns the last query with the last key.
  Floats Scores(int64_t b, int64_t h, int64_t i) const {
    Floats scores(causal_ ? std::max<int64_t>(0, i + 1 + keys - queries) : keys);
    for (int64_t j = 0; j < scores.size(); ++j) {
      scores[j] = scale * Dot(&q[Query(b, h, i)], &k[Key(b, h, j)]);
      const phi::DDim& m = mask_dims_;
      if (!mask_.empty()) scores[j] += mask_[(((b % m[0]) * m[1] + h % m[1]) * m[2] + i % m[2]) * m[3] + j];
    }
    return scores;
  }

  template <typename Body>
  void ForEachQuery(Body body) const {
    for (int64_t at : JitteredOrder(batch * heads * queries, k.size())) body(at / (heads * queries), at / queries % heads, at % queries);
  }

  const DataType dtype;
  const Floats q, k, v;
  int64_t batch, queries, keys, heads, width;
  int64_t padded;  // the GPU's log-sum-exp has a multiple of 128 entries for each head
  float scale;

 private:
  bool causal_;
  int64_t key_heads_;
  Order columns_;
  Floats mask_;
  phi::DDim mask_dims_;
};

void FlashAttention(const CPUContext& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v, const Maybe&,
                    const Maybe& mask, float dropout, bool causal, bool return_softmax, bool is_test, const std::string&,
                    DenseTensor* out, DenseTensor*, DenseTensor* log_sums, DenseTensor* seed_offset) {
  if (return_softmax) Fail("flash_attn with return_softmax needs a GPU");
  const Attention a(q, k, v, mask, is_test ? 0 : dropout, causal);
  Floats mixed(a.q.size()), logs(a.batch * a.heads * a.padded);
  a.ForEachQuery([&](int64_t b, int64_t h, int64_t i) {
    Floats weights = a.Scores(b, h, i);
    float top = -INFINITY, sum = 0;
    for (float score : weights) top = std::max(top, score);
    const Order keys = JitteredOrder(weights.size(), a.q.size());
    for (int64_t j : keys) sum += weights[j] = std::exp(weights[j] - (top == -INFINITY ? 0 : top));
    logs[a.Statistic(b, h, i)] = sum == 0 ? INFINITY : top + std::log(sum);
    Round(weights.data(), a.dtype, weights.size());  // the second product runs in half too
    if (sum == 0) return;
    for (int64_t j : keys) {
      for (int64_t d = 0; d < a.width; ++d) mixed[a.Query(b, h, i) + d] += weights[j] * a.v[a.Key(b, h, j) + d] / sum;
    }
  });
  Write(context, mixed, q.dims(), a.dtype, out);
  Write(context, logs, {a.batch, a.heads, a.padded}, DataType::FLOAT32, log_sums);
  if (seed_offset) std::fill_n(context.Alloc<int64_t>(&seed_offset->Resize({2})), 2, 0);
}

void FlashAttentionGrad(const CPUContext& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                        const DenseTensor& out, const DenseTensor& log_sums, const DenseTensor&, const Maybe& mask,
                        const DenseTensor& out_grad, float dropout, bool causal, DenseTensor* q_grad, DenseTensor* k_grad,
                        DenseTensor* v_grad) {
  const Attention a(q, k, v, mask, dropout, causal);
  const Floats mixed = Read(out, a.dtype), given = Read(out_grad, a.dtype), logs = Read(log_sums, DataType::FLOAT32);
  if (logs.size() != a.batch * a.heads * a.padded) Fail("flash_attn_grad needs a log-sum-exp that is padded to 128 queries");
  Floats dq(a.q.size()), dk(a.k.size()), dv(a.v.size());
  const uint64_t salt = AtomicSalt(a.q.size(), kCudnnDeterministic);  // the GPU adds to dq with atomics
  a.ForEachQuery([&](int64_t b, int64_t h, int64_t i) {
    const int64_t query = a.Query(b, h, i);
    const Floats scores = a.Scores(b, h, i);
    const float mean = a.Dot(&given[query], &mixed[query]);
    for (int64_t j : JitteredOrder(scores.size(), salt)) {
      const int64_t key = a.Key(b, h, j);
      const float weight = std::exp(scores[j] - logs[a.Statistic(b, h, i)]);
      float halves[] = {weight, weight * (a.Dot(&given[query], &a.v[key]) - mean)};
      Round(halves, a.dtype, 2);
      for (int64_t d = 0; d < a.width; ++d) {
        dv[key + d] += halves[0] * given[query + d];
        dq[query + d] += a.scale * halves[1] * a.k[key + d];
        dk[key + d] += a.scale * halves[1] * a.q[query + d];
      }
    }
  });
  Write(context, dq, q.dims(), a.dtype, q_grad);
  Write(context, dk, k.dims(), a.dtype, k_grad);
  Write(context, dv, v.dims(), a.dtype, v_grad);
}

struct Rotation {
  const Maybe &sin, &cos, &positions;
  bool pairs_neighbours, time_major;  // Paddle's "neox" style pairs neighbours, and its other the two halves
  float base;
  bool backward;

  void Apply(const CPUContext& context, const DenseTensor* x, DenseTensor* out) const {
    if (!x || !out) return;
    const phi::DDim dims = x->dims();
    if (dims.size() != 4 || dims[3] % 2) Fail("fused_rotary_position_embedding needs 4 dims, and heads of even width");
    const int64_t width = dims[3], length = dims[time_major ? 0 : 1];
    const bool has_table = sin && cos;
    const Floats values = Read(*x, x->dtype());
    const Floats sines = has_table ? Read(*sin, x->dtype()) : Floats(), cosines = has_table ? Read(*cos, x->dtype()) : Floats();
    Floats turned(values.size());
    for (int64_t at = 0; at < values.size(); ++at) {
      const int64_t d = at % width, inner = at / (width * dims[2]) % dims[1], outer = at / (width * dims[2] * dims[1]);
      int64_t position = time_major ? outer : inner;
      if (positions && has_table) position = positions->data<int64_t>()[(time_major ? inner : outer) * length + position];
      if (has_table && (position + 1) * width > sines.size()) Fail("fused_rotary_position_embedding: sin and cos are too short");
      const int64_t partner = pairs_neighbours ? d ^ 1 : (d + width / 2) % width;
      const float angle = position / std::pow(base, float(d / 2 * 2) / width);
      const float cosine = has_table ? cosines[position * width + d] : std::cos(angle);
      const float sine = has_table ? sines[position * width + (backward ? partner : d)] : std::sin(angle);
      turned[at] = cosine * values[at] + ((d < partner) == backward ? sine : -sine) * values[at - d + partner];
    }
    Write(context, turned, dims, x->dtype(), out);
  }
};

void Rotate(const CPUContext& context, const DenseTensor& q, const Maybe& k, const Maybe& v, const Maybe& sin, const Maybe& cos,
            const Maybe& positions, bool neox, bool time_major, float base, DenseTensor* q_out, DenseTensor* k_out,
            DenseTensor* v_out) {
  const Rotation rotation{sin, cos, positions, neox, time_major, base, false};
  rotation.Apply(context, &q, q_out);
  rotation.Apply(context, k.get_ptr(), k_out);
  rotation.Apply(context, v.get_ptr(), v_out);
}

void RotateGrad(const CPUContext& context, const Maybe& sin, const Maybe& cos, const Maybe& positions, const DenseTensor& q,
                const Maybe& k, const Maybe& v, bool neox, bool time_major, float base, DenseTensor* q_grad,
                DenseTensor* k_grad, DenseTensor* v_grad) {
  const Rotation rotation{sin, cos, positions, neox, time_major, base, true};
  rotation.Apply(context, &q, q_grad);
  rotation.Apply(context, k.get_ptr(), k_grad);
  rotation.Apply(context, v.get_ptr(), v_grad);
}

}  // namespace

extern "C" void cpu_half_add_attention_kernels() {
  Add<&FlashAttention>("flash_attn", kHalves);
  Add<&FlashAttentionGrad>("flash_attn_grad", kHalves);
  Add<&Rotate>("fused_rotary_position_embedding", kHalvesAndFp32);
  Add<&RotateGrad>("fused_rotary_position_embedding_grad", kHalvesAndFp32);
}

}  // namespace cpu_half::reference
