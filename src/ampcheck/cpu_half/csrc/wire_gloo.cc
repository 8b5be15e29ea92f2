// The wire between machines: one of Paddle's own Gloo communicators, among all ranks.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "errors.h"
#include "overrides.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "wire.h"

// The wheel exports Gloo but ships none of its headers.
namespace gloo {
namespace transport {
class UnboundBuffer {
 public:
  virtual ~UnboundBuffer() = 0;
};
namespace tcp {
class UnboundBuffer {
 public:
  void send(int rank, uint64_t slot, size_t offset, size_t bytes);
  void recv(int rank, uint64_t slot, size_t offset, size_t bytes);
  bool waitSend(int* rank, std::chrono::milliseconds timeout);
  bool waitRecv(int* rank, std::chrono::milliseconds timeout);
};
}  // namespace tcp
}  // namespace transport
class Context {
 public:
  std::unique_ptr<transport::UnboundBuffer> createUnboundBuffer(void* memory, size_t bytes);
};
}  // namespace gloo

namespace cpu_half {
namespace {

// Smaller data travels with its envelope. Larger data follows it, in the channel's second slot.
constexpr size_t kMostInline = 64 << 10;
// In effect no timeout. The launcher detects deadlocks, and Gloo's 30 s would fail a slow peer.
constexpr std::chrono::hours kTimeout(24 * 7);

gloo::Context* world = nullptr;

std::atomic<int> threads_in_gloo{0};
struct InGloo {
  InGloo() { ++threads_in_gloo; }
  ~InGloo() { --threads_in_gloo; }
};

class Transfer {
 public:
  Transfer(void* memory, size_t bytes) : bytes_(bytes), buffer_(world->createUnboundBuffer(memory, bytes)) {}
  void StartSend(int peer, uint64_t slot) { Try([&] { InGloo scope; Tcp().send(peer, slot, 0, bytes_); }); }
  void StartReceive(int peer, uint64_t slot) { Try([&] { InGloo scope; Tcp().recv(peer, slot, 0, bytes_); }); }
  void FinishSend() { Try([&] { Tcp().waitSend(nullptr, kTimeout); }); }
  void FinishReceive() { Try([&] { Tcp().waitRecv(nullptr, kTimeout); }); }

 private:
  template <typename Step>
  static void Try(Step step) {
    try {
      step();
    } catch (const std::exception& error) {
      Fail(error.what());
    }
  }

  gloo::transport::tcp::UnboundBuffer& Tcp() { return *reinterpret_cast<gloo::transport::tcp::UnboundBuffer*>(buffer_.get()); }

  size_t bytes_;
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
};

struct Parcel {
  explicit Parcel(size_t bytes) : size(bytes), memory(new char[bytes]), transfer(memory.get(), bytes) {}
  size_t size;
  std::unique_ptr<char[]> memory;
  Transfer transfer;
};

// Keeps each sent message until Gloo is done with it. Gloo has only a blocking wait for that, so a
// thread does the waiting.
class Outbox {
 public:
  static Outbox& Instance() {
    static Outbox& outbox = *new Outbox;
    return outbox;
  }

  void Send(std::unique_ptr<Parcel> parcel, int peer, uint64_t slot) {
    parcel->transfer.StartSend(peer, slot);
    std::lock_guard lock(mutex_);
    bytes_ += parcel->size;
    sent_.push_back(std::move(parcel));
    if (IsWorthSweeping()) changed_.notify_all();
  }

 private:
  Outbox() {
    std::thread([this] { Sweep(); }).detach();
    std::atexit([] { Instance().Drain(); });
  }

  bool IsWorthSweeping() const { return sent_.size() >= 64 || bytes_ >= 1 << 20 || (is_draining_ && !sent_.empty()); }

  void Sweep() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [this] { return IsWorthSweeping(); });
      auto parcels = std::exchange(sent_, {});
      bytes_ = 0;
      is_sweeping_ = true;
      lock.unlock();
      for (; !parcels.empty(); parcels.pop_front()) {
        try {
          parcels.front()->transfer.FinishSend();
        } catch (const std::exception&) {  // the peer is gone, which the next call to it reports
        }
      }
      lock.lock();
      is_sweeping_ = false;
      changed_.notify_all();
    }
  }

  void Drain() {
    if (getpid() != owner_) return;  // a forked child, which has neither the thread nor the sends
    std::unique_lock lock(mutex_);
    is_draining_ = true;
    changed_.notify_all();
    changed_.wait_for(lock, kTimeToDrain, [this] { return sent_.empty() && !is_sweeping_; });
  }

  const pid_t owner_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::unique_ptr<Parcel>> sent_;
  size_t bytes_ = 0;
  bool is_sweeping_ = false, is_draining_ = false;
};

struct Inbox {
  std::mutex mutex;
  Parcel parcel{sizeof(Envelope) + kMostInline};
  bool is_listening = false;
};

Inbox& InboxOf(uint64_t channel, int peer) {
  static std::mutex mutex;
  static auto& inboxes = *new std::map<std::pair<uint64_t, int>, Inbox>;
  std::lock_guard lock(mutex);
  return inboxes[{channel, peer}];
}

class GlooWire : public Wire {
 public:
  void Send(uint64_t channel, int peer, const Envelope& envelope, const void* data) override {
    const size_t inline_bytes = envelope.bytes <= kMostInline ? envelope.bytes : 0;
    auto head = std::make_unique<Parcel>(sizeof envelope + inline_bytes);
    std::memcpy(head->memory.get(), &envelope, sizeof envelope);
    if (inline_bytes) std::memcpy(head->memory.get() + sizeof envelope, data, inline_bytes);
    Outbox::Instance().Send(std::move(head), peer, 2 * channel);
    if (inline_bytes == envelope.bytes) return;
    auto body = std::make_unique<Parcel>(envelope.bytes);
    std::memcpy(body->memory.get(), data, envelope.bytes);
    Outbox::Instance().Send(std::move(body), peer, 2 * channel + 1);
  }

  Envelope Receive(uint64_t channel, int peer, const Envelope& expected, void* data) override {
    Inbox& inbox = InboxOf(channel, peer);
    std::lock_guard lock(inbox.mutex);
    if (!std::exchange(inbox.is_listening, false)) inbox.parcel.transfer.StartReceive(peer, 2 * channel);
    inbox.parcel.transfer.FinishReceive();
    Envelope found;
    std::memcpy(&found, inbox.parcel.memory.get(), sizeof found);
    if (!(found == expected)) return found;
    if (found.bytes > kMostInline) {
      Transfer body(data, found.bytes);
      body.StartReceive(peer, 2 * channel + 1);
      body.FinishReceive();
    } else if (found.bytes) {
      std::memcpy(data, inbox.parcel.memory.get() + sizeof found, found.bytes);
    }
    // Gloo sends only once a receive is posted. Posting it now saves the next message a round trip.
    try {
      inbox.parcel.transfer.StartReceive(peer, 2 * channel);
      inbox.is_listening = true;
    } catch (const std::exception&) {  // the peer has finished and left
    }
    return found;
  }
};

}  // namespace

// Gloo's thread spins while another holds a connection's lock. With more ranks than cores the
// holder is often waiting for that very core, so give it up. This override only saves time.
void HandleGlooEvents(void* pair, int events) asm("_ZThn16_N4gloo9transport3tcp4Pair12handleEventsEi");
void HandleGlooEvents(void* pair, int events) {
  static const auto original = Original(&HandleGlooEvents);
  if (threads_in_gloo > 0) std::this_thread::yield();
  original(pair, events);
}

Wire* JoinOverGloo(const std::shared_ptr<phi::distributed::Store>& store, int rank, int size) {
  using phi::distributed::CommContextManager;
  struct PaddlesCommunicator : phi::distributed::CommContext {
    std::shared_ptr<gloo::Context> gloo_context;
  };
  const std::string key = "cpu_half/world";
  Original(&CommContextManager::CreateGlooCommContext)(store, key, rank, size);
  world = static_cast<PaddlesCommunicator*>(CommContextManager::GetInstance().Get(key))->gloo_context.get();
  return new GlooWire;
}

}  // namespace cpu_half
