// Paddle aligns every CPU tensor to a page. With tensors this small, that shreds malloc's heap.
// These two overrides only save time, so a Paddle that does not call them is accepted.
#include <cstdlib>

#include "errors.h"
#include "paddle/phi/core/memory/allocation/cpu_allocator.h"

namespace paddle::memory::allocation {

// Paddle's FreeImpl would pass the aligned address to free().
void CPUAllocator::FreeImpl(phi::Allocation* allocation) {
  std::free(static_cast<Allocation*>(allocation)->base_ptr());
  delete allocation;
}

phi::Allocation* CPUAllocator::AllocateImpl(size_t size) {
  constexpr size_t kCacheLine = 64;  // enough for MKL and Eigen to give the same bits
  char* block = size < SIZE_MAX - kCacheLine ? static_cast<char*>(std::malloc(size + kCacheLine)) : nullptr;
  if (!block) cpu_half::Fail("out of memory: cannot allocate " + std::to_string(size) + " bytes");
  return new Allocation(block + (-reinterpret_cast<uintptr_t>(block) & (kCacheLine - 1)), block, size, phi::CPUPlace());
}

}  // namespace paddle::memory::allocation
