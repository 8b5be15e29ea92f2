#include "halves.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "paddle/phi/backends/context_pool.h"

namespace cpu_half {
namespace {

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

constexpr uint16_t kHalfNan = 0x7fff;

float FromFp16(uint32_t bits) {
  const uint32_t sign = (bits & 0x8000) << 16, rest = bits & 0x7fff;
  if (rest < 0x400) return BitCast<float>(sign | BitCast<uint32_t>(rest * 0x1p-24f));
  return BitCast<float>(sign | ((rest << 13) + (rest < 0x7c00 ? 0x38000000 : 0x70000000)));
}

uint16_t ToFp16(float value) {
  const uint32_t bits = BitCast<uint32_t>(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (value != value) return kHalfNan;
  if (rest >= BitCast<uint32_t>(65520.f)) return sign | 0x7c00;
  // The last bit of 0.5 is worth one subnormal step, so the addition does the rounding.
  if (rest < BitCast<uint32_t>(0x1p-14f)) return sign | uint16_t(BitCast<uint32_t>(BitCast<float>(rest) + 0.5f));
  return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
}

uint16_t ToBf16(float value) {
  const uint32_t bits = BitCast<uint32_t>(value);
  return value != value ? kHalfNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The two vector routines convert all whole runs of 8 values, and return how many values that is.
#ifdef __x86_64__
typedef short Shorts __attribute__((vector_size(16), aligned(2), may_alias));
typedef unsigned short Halves __attribute__((vector_size(16), aligned(2), may_alias));
typedef unsigned Words __attribute__((vector_size(32)));
typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));

// Every chip with AVX2 has F16C too.
bool HasVectors() { return __builtin_cpu_supports("avx2"); }

__attribute__((target("avx2,f16c"))) int64_t WidenRuns(const uint16_t* from, bool is_fp16, int64_t count, float* to) {
  int64_t at = 0;
  for (; at + 8 <= count; at += 8) {
    const Halves bits = *reinterpret_cast<const Halves*>(from + at);
    if (is_fp16) *reinterpret_cast<Floats*>(to + at) = __builtin_ia32_vcvtph2ps256(Shorts(bits));
    else *reinterpret_cast<Floats*>(to + at) = Floats(__builtin_convertvector(bits, Words) << 16);
  }
  return at;
}

__attribute__((target("avx2,f16c"))) int64_t NarrowRuns(const float* from, bool is_fp16, int64_t count, uint16_t* to) {
  int64_t at = 0;
  for (; at + 8 <= count; at += 8) {
    const Floats values = *reinterpret_cast<const Floats*>(from + at);
    if (is_fp16) {
      *reinterpret_cast<Shorts*>(to + at) = __builtin_ia32_vcvtps2ph256(values, /*nearest-even*/ 0);
    } else {
      const Words bits = Words(values), is_nan = Words(values != values);
      const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      *reinterpret_cast<Halves*>(to + at) = __builtin_convertvector((rounded & ~is_nan) | (is_nan & kHalfNan), Halves);
    }
  }
  return at;
}
#else
bool HasVectors() { return false; }
int64_t WidenRuns(const uint16_t*, bool, int64_t, float*) { return 0; }
int64_t NarrowRuns(const float*, bool, int64_t, uint16_t*) { return 0; }
#endif

// Paddle's allocator aligns to pages and keeps statistics, which costs more than a small kernel.
class Scratch : public phi::Allocation {
 public:
  explicit Scratch(size_t bytes) : Allocation(nullptr, bytes, phi::CPUPlace()), block_(new char[bytes + kAlignment]) {
    ptr_ = block_.get() + (-reinterpret_cast<uintptr_t>(block_.get()) & (kAlignment - 1));
  }

 private:
  static constexpr size_t kAlignment = 64;
  std::unique_ptr<char[]> block_;
};

std::vector<uint16_t> InRowOrder(const DenseTensor& x) {
  std::vector<uint16_t> values(x.numel());
  for (int64_t at = 0; at < x.numel(); ++at) {
    int64_t offset = 0, rest = at;
    for (int axis = x.dims().size(); axis--; rest /= x.dims()[axis]) offset += rest % x.dims()[axis] * x.strides()[axis];
    values[at] = static_cast<const uint16_t*>(x.data())[offset];
  }
  return values;
}

}  // namespace

const phi::CPUContext& Cpu() {
  return *static_cast<phi::CPUContext*>(phi::DeviceContextPool::Instance().Get(phi::CPUPlace()));
}

void Widen(const void* from, DataType half, int64_t count, float* to) {
  const auto* bits = static_cast<const uint16_t*>(from);
  const bool is_fp16 = half == DataType::FLOAT16;
  for (int64_t at = HasVectors() ? WidenRuns(bits, is_fp16, count, to) : 0; at < count; ++at)
    to[at] = is_fp16 ? FromFp16(bits[at]) : BitCast<float>(uint32_t{bits[at]} << 16);
}

void Narrow(const float* from, DataType half, int64_t count, void* to) {
  auto* bits = static_cast<uint16_t*>(to);
  const bool is_fp16 = half == DataType::FLOAT16;
  for (int64_t at = HasVectors() ? NarrowRuns(from, is_fp16, count, bits) : 0; at < count; ++at)
    bits[at] = is_fp16 ? ToFp16(from[at]) : ToBf16(from[at]);
}

void Round(float* values, DataType type, int64_t count) {
  if (!IsHalf(type)) return;
  constexpr int64_t kRun = 1024;
  uint16_t bits[kRun];
  for (int64_t at = 0; at < count; at += kRun) {
    Narrow(values + at, type, std::min(kRun, count - at), bits);
    Widen(bits, type, std::min(kRun, count - at), values + at);
  }
}

DenseTensor Widen(const DenseTensor& x) {
  phi::DenseTensorMeta meta = x.meta();
  meta.dtype = DataType::FLOAT32;
  meta.offset = 0;
  const bool is_dense = !x.initialized() || meta.is_contiguous();
  if (!is_dense) meta.strides = meta.calc_strides(meta.dims);
  if (!x.initialized()) {
    return DenseTensor(x.Holder() ? std::make_shared<phi::Allocation>(nullptr, 0, phi::CPUPlace()) : nullptr, meta);
  }
  const int64_t count = x.numel();
  auto memory = std::make_shared<Scratch>(std::max<int64_t>(count, 0) * sizeof(float));
  if (count > 0) Widen(is_dense ? x.data() : InRowOrder(x).data(), x.dtype(), count, static_cast<float*>(memory->ptr()));
  return DenseTensor(memory, meta);
}

void Narrow(const DenseTensor& wide, DataType half, DenseTensor* out) {
  out->Resize(wide.dims());
  void* to = Cpu().Alloc(out, half);
  if (wide.numel() > 0) Narrow(static_cast<const float*>(wide.data()), half, wide.numel(), to);
}

}  // namespace cpu_half
