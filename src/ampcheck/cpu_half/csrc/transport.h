// Ordered messages between ranks, over one set of connections that joins them all. A send never waits.
#pragma once

#include <cstdint>
#include <memory>

#include "paddle/phi/common/data_type.h"
#include "paddle/phi/core/distributed/store/store.h"

namespace cpu_half {

enum class Call : int32_t { kSend, kAllGather, kAllReduce, kAllToAll, kBarrier, kBroadcast, kGather, kReduce, kReduceScatter, kScatter, kReceipt };

// The header of a message. The receiver passes the header that it expects, and a difference is an
// error.
struct Envelope {
  Call call;
  phi::DataType dtype;
  int64_t count;
  uint64_t bytes;

  bool operator==(const Envelope& other) const {
    return call == other.call && dtype == other.dtype && count == other.count && bytes == other.bytes;
  }
};

inline bool is_loopback_only = true;

// Only the first call does anything.
void JoinWorld(const std::shared_ptr<phi::distributed::Store>& store, int rank, int size);

// Messages keep their order for each channel and peer. A channel is a number below 2^62, and a
// peer is a global rank. Post copies the data.
void Post(uint64_t channel, int peer, const Envelope& envelope, const void* data);
void Take(uint64_t channel, int peer, const Envelope& expected, void* data);

}  // namespace cpu_half
