// A static graph's executor as on a GPU: a device context for each ring, and memory freed at once.
//
// A collective kernel takes its communicator from its device context. On a GPU the executor gives
// each op its ring's context. On a CPU all ops share one, which keeps the first ring that it meets.
#include <map>
#include <memory>
#include <string>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/pir/include/core/builtin_attribute.h"
#include "paddle/pir/include/core/operation.h"

namespace {

// Never destroyed: at exit the executor's threads may outlive this library's statics.
std::map<int, phi::CPUContext*>& RingContexts() {
  static auto* contexts = new std::map<int, phi::CPUContext*>;
  return *contexts;
}

phi::CPUContext* NewContext(phi::distributed::CommContext* communicator) {
  const phi::DeviceContext* shared = phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
  auto* context = new phi::CPUContext(phi::CPUPlace());
  context->SetAllocator(&shared->GetAllocator());
  context->SetHostAllocator(&shared->GetHostAllocator());
  context->SetZeroAllocator(&shared->GetZeroAllocator());
  context->SetHostZeroAllocator(&shared->GetHostZeroAllocator());
  context->SetCommContext(communicator);
  return context;
}

}  // namespace

// From now on, ops with this ring_id use the communicator that was created under `key`.
extern "C" void cpu_half_add_ring(int ring_id, const char* key) {
  RingContexts()[ring_id] = NewContext(phi::distributed::CommContextManager::GetInstance().Get(key));
}

namespace paddle::platform {
class DeviceEvent;
}

namespace paddle::framework {

// A GPU's executor frees a tensor after its last use. A CPU's leaves that to another thread, so
// that a step's peak would depend on the machine's load. Here the caller drops the last reference.
class InterpreterCoreEventGarbageCollector {
  void Free(const std::shared_ptr<phi::Allocation>&, platform::DeviceEvent*, const phi::DeviceContext*);
};
void InterpreterCoreEventGarbageCollector::Free(const std::shared_ptr<phi::Allocation>&, platform::DeviceEvent*,
                                                const phi::DeviceContext*) {}

namespace interpreter {
void SetDeviceCommContext(pir::Operation* op, phi::DeviceContext* context);
}

// Overrides the wheel's version. A CPU has no streams, so only the ring matters.
phi::DeviceContext* ParseDeviceContext(pir::Operation* op, phi::DeviceContext* shared, const phi::Place&,
                                       const std::string& /*stream*/, int /*priority*/) {
  if (op->HasAttribute("ring_id")) {
    const auto ring = RingContexts().find(op->attribute<pir::Int32Attribute>("ring_id").data());
    if (ring != RingContexts().end()) return ring->second;
  }
  if (shared) interpreter::SetDeviceCommContext(op, shared);
  return shared;
}

}  // namespace paddle::framework
