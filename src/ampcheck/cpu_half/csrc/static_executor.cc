// A static graph's executor as on a GPU: a device context for each ring, and memory freed at once.
//
// A collective kernel takes its communicator from its device context. On a GPU the executor gives
// each op its ring's context. On a CPU all ops share one, which keeps the first ring that it meets.
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/pir/include/core/builtin_attribute.h"
#include "paddle/pir/include/core/operation.h"
#include "streams.h"

namespace {

constexpr size_t kLargeBytes = 4 << 20;  // the default of NCCL_BUFFSIZE
constexpr const char* kComputeStream = "DefaultStream";

struct LargeSend {
  cpu_half::Group* group;
  int peer;
};

// Never destroyed: at exit the executor's threads may outlive this library's statics.
auto& rings = *new std::map<int, phi::distributed::CommContext*>;
auto& contexts = *new std::map<std::pair<phi::distributed::CommContext*, std::string>, phi::CPUContext*>;  // by ring and stream
auto& unfinished_sends = *new std::map<std::string, std::vector<LargeSend>>;  // by stream

std::string StreamOf(const phi::CPUContext& context) {
  for (const auto& [key, known] : contexts) {
    if (known == &context) return key.second;
  }
  return kComputeStream;
}

cpu_half::Group* RingOf(const phi::CPUContext& context) { return static_cast<cpu_half::Group*>(context.GetCommContext()); }

void FinishSends(const std::string& stream) {
  for (const LargeSend& send : std::exchange(unfinished_sends[stream], {})) send.group->AwaitReceipt(send.peer);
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

void cpu_half::AfterSend(const phi::CPUContext& context, Span sent, int peer) {
  if (sent.Bytes() >= kLargeBytes) unfinished_sends[StreamOf(context)].push_back({RingOf(context), peer});
  FinishSends(kComputeStream);
}

void cpu_half::BeforeReceive(const phi::CPUContext& context) { FinishSends(StreamOf(context)); }

void cpu_half::AfterReceive(const phi::CPUContext& context, Span received, int peer) {
  if (received.Bytes() >= kLargeBytes) RingOf(context)->SendReceipt(peer);
}

// From now on, ops with this ring_id use the communicator that was created under `key`.
extern "C" void cpu_half_add_ring(int ring_id, const char* key) {
  rings[ring_id] = phi::distributed::CommContextManager::GetInstance().Get(key);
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

// Overrides the wheel's version. Each ring has a context for each stream that it is used on.
phi::DeviceContext* ParseDeviceContext(pir::Operation* op, phi::DeviceContext* shared, const phi::Place&,
                                       const std::string& stream, int /*priority*/) {
  const auto ring = op->HasAttribute("ring_id") ? rings.find(op->attribute<pir::Int32Attribute>("ring_id").data()) : rings.end();
  if (ring != rings.end()) {
    phi::CPUContext*& context = contexts[{ring->second, stream}];
    return context ? context : context = NewContext(ring->second);
  }
  if (shared) interpreter::SetDeviceCommContext(op, shared);
  return shared;
}

}  // namespace paddle::framework
