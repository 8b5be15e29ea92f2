// The parts of the library that change Paddle's registries. Each throws if it cannot.
#pragma once

#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace cpu_half {

void InstallHalfKernels();
void InstallCasts();
void InstallCommunicationKernels();
void InstallHalfReshard();

inline phi::KernelKey CpuKey(phi::DataType dtype) { return {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype}; }

// Registers a kernel that takes the arguments of the op's fp32 one. The executor of static graphs
// calls `boxed`, and dygraph calls `typed`.
void Register(const std::string& op, phi::DataType dtype, phi::KernelFn boxed, void* typed);

}  // namespace cpu_half
