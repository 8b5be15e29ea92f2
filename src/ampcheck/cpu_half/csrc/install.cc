#include <stdexcept>

#include "overrides.h"
#include "parts.h"

// Defined in static_*.cc.
namespace pir {
class Operation;
}
namespace paddle::dialect {
bool IsLegacyOp(const std::string& name);
}
namespace paddle::framework {
phi::DeviceContext* ParseDeviceContext(pir::Operation*, phi::DeviceContext*, const phi::Place&, const std::string&, int);
}

static const cpu_half::Override static_graph_overrides[] = {
    {"IsLegacyOp", &paddle::dialect::IsLegacyOp},
    {"ParseDeviceContext", &paddle::framework::ParseDeviceContext},
};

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
