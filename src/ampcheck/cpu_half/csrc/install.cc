#include <stdexcept>

#include "overrides.h"
#include "parts.h"

// Call once, after Paddle is imported.
extern "C" const char* cpu_half_install() {
  using namespace cpu_half;
  return ErrorOf([] {
    std::string unused;
    for (const std::string& name : UnusedOverrides()) unused += (unused.empty() ? "" : ", ") + name;
    if (!unused.empty()) throw std::runtime_error("it does not call the replacement for " + unused);
    InstallCasts();
    InstallHalfKernels();
    InstallCommunicationKernels();
    InstallHalfReshard();
  });
}
