// The backends of the transport: Unix sockets on one machine, and Gloo between machines.
#pragma once

#include <memory>

#include "paddle/phi/core/distributed/store/store.h"
#include "transport.h"

namespace cpu_half {

class Wire {
 public:
  virtual ~Wire() = default;
  virtual void Send(uint64_t channel, int peer, const Envelope& envelope, const void* data) = 0;
  // Returns the next message's envelope, and fills `data` only if it is the expected one.
  virtual Envelope Receive(uint64_t channel, int peer, const Envelope& expected, void* data) = 0;
};

// Each blocks until it is connected to all `size` ranks.
Wire* JoinOverUnixSockets(const std::shared_ptr<phi::distributed::Store>& store, int rank, int size);
Wire* JoinOverGloo(const std::shared_ptr<phi::distributed::Store>& store, int rank, int size);

// How long a process that ends right after a send waits for its peer to take it.
constexpr std::chrono::seconds kTimeToDrain(30);

}  // namespace cpu_half
