// Replaces Paddle's Gloo communicator with Group. The wheel's communicator blocks in a send, adds
// fp16 wrongly, cannot average, and lets groups that form at the same time read each other's
// rendezvous keys.
#include <mutex>
#include <optional>
#include <set>

#include "errors.h"
#include "group.h"
#include "overrides.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/phi/core/distributed/store/store.h"

// Paddle's headers for these need Gloo's, which the wheel does not ship.
namespace gloo {
namespace transport {
class Device;
}
namespace rendezvous {
class Store;
class Context {
 public:
  void connectFullMesh(Store& store, std::shared_ptr<transport::Device>& device);
};
}  // namespace rendezvous
}  // namespace gloo

namespace paddle::distributed {
class ProcessGroupGloo {
 public:
  static std::shared_ptr<gloo::transport::Device> createDeviceForInterface(const std::string& name);
  static std::shared_ptr<gloo::transport::Device> createDefaultDevice();
};
}  // namespace paddle::distributed

namespace phi::distributed {
int64_t GetCurGlobalRank();
int64_t GetGlobalWorldSize();

// Paddle only ever calls these methods on a Group.
class GlooCommContext {
 public:
  void Broadcast(DenseTensor* out, const DenseTensor& x, int root, uint32_t tag);
  void AllReduce(DenseTensor* out, const DenseTensor& x, int reduction, uint32_t tag);
  void Reduce(DenseTensor* out, const DenseTensor& x, int reduction, int root, uint32_t tag);
  void AllGather(DenseTensor* out, const DenseTensor& x, uint32_t tag);
  void Gather(DenseTensor* out, const DenseTensor& x, int root, uint32_t tag);
  void Scatter(DenseTensor* out, const DenseTensor& x, int root, int size, uint32_t tag);
  void Barrier();
  void Send(const DenseTensor& x, int peer, uint32_t tag);
  void Recv(DenseTensor* out, int peer, uint32_t tag);

 private:
  using Span = cpu_half::Span;
  cpu_half::Group& Self() { return *reinterpret_cast<cpu_half::Group*>(this); }
  std::vector<Span> PartsOf(const DenseTensor& x) { return Span::Of(x).Split(Self().GetSize()); }
  std::vector<Span> PartsOnRoot(const DenseTensor& x, int root) {
    return Self().GetRank() == root ? PartsOf(x) : std::vector<Span>();
  }
};

void GlooCommContext::Broadcast(DenseTensor* out, const DenseTensor& x, int root, uint32_t) {
  Self().Broadcast(Span::Of(Self().GetRank() == root ? x : *out), Span::Of(*out), root);
}
void GlooCommContext::AllReduce(DenseTensor* out, const DenseTensor& x, int reduction, uint32_t) {
  Self().AllReduce(Span::Of(x), Span::Of(*out), cpu_half::Reduction(reduction));
}
void GlooCommContext::Reduce(DenseTensor* out, const DenseTensor& x, int reduction, int root, uint32_t) {
  Self().Reduce(Span::Of(x), Span::Of(*out), cpu_half::Reduction(reduction), root);
}
void GlooCommContext::AllGather(DenseTensor* out, const DenseTensor& x, uint32_t) {
  Self().AllGather(Span::Of(x), PartsOf(*out));
}
void GlooCommContext::Gather(DenseTensor* out, const DenseTensor& x, int root, uint32_t) {
  Self().Gather(Span::Of(x), PartsOnRoot(*out, root), root);
}
void GlooCommContext::Scatter(DenseTensor* out, const DenseTensor& x, int root, int, uint32_t) {
  Self().Scatter(PartsOnRoot(x, root), Span::Of(*out), root);
}
void GlooCommContext::Barrier() { Self().Barrier(); }
void GlooCommContext::Send(const DenseTensor& x, int peer, uint32_t) { Self().Send(Span::Of(x), peer); }
void GlooCommContext::Recv(DenseTensor* out, int peer, uint32_t) { Self().Receive(Span::Of(*out), peer); }

}  // namespace phi::distributed

namespace cpu_half {
namespace {

using phi::distributed::CommContextManager;
using phi::distributed::GlooCommContext;
using phi::distributed::Store;

thread_local std::optional<std::vector<int>> next_members;
std::mutex store_mutex;  // the store's client has a single socket

// Paddle's C++ tells a communicator only its size, so the members exchange their ranks through the
// store.
Group::GlobalRankOf AskTheStore(const std::shared_ptr<Store>& store, const std::string& key, int rank, int size) {
  const auto key_of = [key](int member) { return "cpu_half/" + key + "/" + std::to_string(member); };
  const std::string own = std::to_string(phi::distributed::GetCurGlobalRank());
  std::lock_guard lock(store_mutex);
  store->set(key_of(rank), {own.begin(), own.end()});
  return [=, known = std::vector<int>(size, -1)](int member) mutable {
    std::lock_guard lock(store_mutex);
    if (known[member] < 0) {
      const std::vector<uint8_t> text = store->get(key_of(member));
      known[member] = std::stoi(std::string(text.begin(), text.end()));
    }
    return known[member];
  };
}

// On first use, an NCCL group publishes its address in the store under the group's id alone. So the
// ranks of two groups with one id can read each other's address.
auto RefuseSharedId(const std::shared_ptr<Store>& store, const std::string& id, const std::string& name) {
  return [=, claimed = std::set<std::string>()](const std::string& communicator) mutable {
    std::lock_guard lock(store_mutex);
    if (!claimed.insert(communicator).second) return;
    const std::string key = "cpu_half/users/" + id + "/" + communicator;
    if (store->add(key + "/" + name, 1) == 1 && store->add(key, 1) > 1) {
      Fail("Two groups with different ranks have the id " + id + ". On GPUs that can hang or connect the wrong ranks. "
           "Every rank must call new_group for every group, in the same order.");
    }
  };
}

void FormGroup(const std::shared_ptr<Store>& store, const std::string& key, int rank, int size) {
  const auto members = std::exchange(next_members, std::nullopt);
  JoinWorld(store, phi::distributed::GetCurGlobalRank(), phi::distributed::GetGlobalWorldSize());
  auto& manager = CommContextManager::GetInstance();
  const bool is_new = !manager.Has(key);
  auto* group = static_cast<Group*>(is_new ? manager.Emplace(key, std::make_unique<Group>(rank, size)) : manager.Get(key));
  if (members) {
    std::string name = key;
    for (int member : *members) name += " " + std::to_string(member);
    group->Form(rank, size, name, [ranks = *members](int member) { return ranks.at(member); });
    group->on_message = RefuseSharedId(store, key, name);
  } else if (is_new) {
    group->Form(rank, size, key, AskTheStore(store, key, rank, size));
  } else if (group->GetRank() != rank || group->GetSize() != size) {
    Fail("another group already has the communicator " + key);
  }
}

const Override gloo_overrides[] = {
    {"CreateGlooCommContext", &CommContextManager::CreateGlooCommContext},
    {"connectFullMesh", &gloo::rendezvous::Context::connectFullMesh},
    {"GlooCommContext::AllGather", &GlooCommContext::AllGather},
    {"GlooCommContext::AllReduce", &GlooCommContext::AllReduce},
    {"GlooCommContext::Barrier", &GlooCommContext::Barrier},
    {"GlooCommContext::Broadcast", &GlooCommContext::Broadcast},
    {"GlooCommContext::Gather", &GlooCommContext::Gather},
    {"GlooCommContext::Recv", &GlooCommContext::Recv},
    {"GlooCommContext::Reduce", &GlooCommContext::Reduce},
    {"GlooCommContext::Scatter", &GlooCommContext::Scatter},
    {"GlooCommContext::Send", &GlooCommContext::Send},
    {"createDefaultDevice", &paddle::distributed::ProcessGroupGloo::createDefaultDevice},
    {"createDeviceForInterface", &paddle::distributed::ProcessGroupGloo::createDeviceForInterface},
};

}  // namespace

// The global ranks of the process group that this thread makes next.
extern "C" void cpu_half_name_members(const int* ranks, int size) { next_members.emplace(ranks, ranks + size); }

}  // namespace cpu_half

void phi::distributed::CommContextManager::CreateGlooCommContext(const std::shared_ptr<Store>& store,
                                                                 const std::string& key, int rank, int size) {
  cpu_half::FormGroup(store, key, rank, size);
}

// Each process group would also start a thread and connect a second mesh, which it never uses.
void gloo::rendezvous::Context::connectFullMesh(Store& store, std::shared_ptr<transport::Device>& device) {
  if (!device) return;
  using Connect = void (*)(Context*, Store&, std::shared_ptr<transport::Device>&);
  reinterpret_cast<Connect>(cpu_half::OriginalAt(cpu_half::AddressOf(&Context::connectFullMesh)))(this, store, device);
}
std::shared_ptr<gloo::transport::Device> paddle::distributed::ProcessGroupGloo::createDefaultDevice() { return nullptr; }
std::shared_ptr<gloo::transport::Device> paddle::distributed::ProcessGroupGloo::createDeviceForInterface(const std::string&) {
  return nullptr;
}
