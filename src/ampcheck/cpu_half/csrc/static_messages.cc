// Kernels for send_v2 and recv_v2, which carry tensors between a static graph's pipeline stages.
//
// The wheel's CPU kernels only raise, and are of the legacy kind, whose headers it does not ship.
// So the two ops are declared ordinary ones, and their kernels hand the work to p_send and p_recv.
#include <dlfcn.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace paddle::dialect {

bool IsLegacyOp(const std::string& name) {
  static const auto wheels = reinterpret_cast<bool (*)(const std::string&)>(dlsym(
      RTLD_NEXT, "_ZN6paddle7dialect10IsLegacyOpERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"));
  return name != "pd_op.send_v2" && name != "pd_op.recv_v2" && wheels(name);
}

}  // namespace paddle::dialect

namespace {

// The order in which the executor passes the attributes of both ops. Only recv_v2 has the last two.
enum Attribute { kRingId, kDynamicShape, kPeer, kOutShape, kDtype };

void AddKernels(const std::string& name, const std::string& worker, const std::vector<Attribute>& wanted) {
  auto& kernels = phi::KernelFactory::Instance().kernels();
  phi::KernelKeyMap by_key;
  for (const auto& entry : kernels.at(worker)) {
    const phi::Kernel work = entry.second;
    const auto forward = [work, wanted](phi::KernelContext* call) {
      phi::KernelContext inner(const_cast<phi::CPUContext*>(&call->GetDeviceContext<phi::CPUContext>()));
      if (call->InputsSize()) inner.EmplaceBackInput(&call->InputAt<phi::DenseTensor>(0));
      for (Attribute attribute : wanted) inner.EmplaceBackAttr(call->AttrAt(attribute));
      if (call->OutputsSize()) inner.EmplaceBackOutput(call->MutableOutputAt<phi::DenseTensor>(0));
      work(&inner);
    };
    // Paddle wants an entry for dygraph mode too, which never calls these ops.
    phi::Kernel kernel(forward, reinterpret_cast<void*>(&std::abort));
    *kernel.mutable_args_def() = work.args_def();
    by_key[entry.first] = kernel;
  }
  kernels[name] = by_key;
}

}  // namespace

// Call once, after p_send and p_recv have their kernels.
extern "C" void cpu_half_add_message_kernels() {
  AddKernels("send_v2", "p_send", {kPeer, kDynamicShape});
  AddKernels("recv_v2", "p_recv", {kPeer, kDtype, kOutShape, kDynamicShape});
}
