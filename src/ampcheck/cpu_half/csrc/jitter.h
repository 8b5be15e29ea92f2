// With a jitter, CPU ranks change their order of sums, ring, generator and allocator, as another device may.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "half_call.h"

namespace cpu_half {

// The seed of every difference. With 0 there is none.
inline uint64_t jitter = 0;

// The numbers below `size`, in an order that depends on the jitter and on `salt`.
std::vector<int64_t> JitteredOrder(int64_t size, uint64_t salt);

constexpr const char* kCudnnDeterministic = "FLAGS_cudnn_deterministic";

// A salt for atomic additions: it differs for each call and rank, unless the flag is on.
uint64_t AtomicSalt(uint64_t salt, const char* determinism_flag);

// Whether the jitter changes this op, whose fp32 kernel must then be wrapped too.
bool IsJittered(const std::string& op);

// Calls `compute` so that it adds its terms in another order. `arguments` hold no half tensor.
void ComputeWithJitter(const std::string& op, Arguments& arguments, const std::function<void()>& compute);

}  // namespace cpu_half
