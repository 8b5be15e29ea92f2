// The collectives of a group of ranks, with NCCL's arithmetic.
#pragma once

#include <functional>
#include <vector>

#include "halves.h"
#include "paddle/phi/core/distributed/comm_context.h"
#include "transport.h"

namespace cpu_half {

// In the order of Paddle's ReduceType, whose first five are also its ReduceOp.
enum class Reduction : int { kSum, kMax, kMin, kProduct, kAverage, kAny, kAll };

struct Span {
  DataType dtype;
  void* data;
  int64_t count;

  static Span Of(const DenseTensor& x);
  size_t Bytes() const { return count * phi::SizeOf(dtype); }
  // The sizes of the parts differ by at most one.
  std::vector<Span> Split(int parts) const;
};

class Group : public phi::distributed::CommContext {
 public:
  // `name` distinguishes this group's messages from those of other groups with the same ranks.
  using GlobalRankOf = std::function<int(int member)>;
  Group(int rank, int size) : CommContext(rank, size) {}
  void Form(int rank, int size, const std::string& name, GlobalRankOf global_rank_of);

  // If set, called before each message with the name of the communicator that NCCL would use for it.
  std::function<void(const std::string& communicator)> on_message;

  void Send(Span x, int peer);
  void Receive(Span out, int peer);
  // Together these make a send wait until it has been received.
  void SendReceipt(int peer);
  void AwaitReceipt(int peer);
  void Barrier();
  void Broadcast(Span x, Span out, int root);
  void Gather(Span x, const std::vector<Span>& outs, int root);
  void Scatter(const std::vector<Span>& parts, Span out, int root);
  void AllGather(Span x, const std::vector<Span>& outs);
  void AllToAll(const std::vector<Span>& parts, const std::vector<Span>& outs);
  void Reduce(Span x, Span out, Reduction reduction, int root);
  void ReduceScatter(const std::vector<Span>& parts, Span out, Reduction reduction);
  void AllReduce(Span x, Span out, Reduction reduction);

 private:
  void PostTo(int member, Call call, Span x);
  void TakeFrom(int member, Call call, Span out);
  void PostToOthers(Call call, const std::vector<Span>& parts);
  void TakeFromAll(Call call, Span own, const std::vector<Span>& outs);
  uint64_t ChannelOf(Call call) const;
  int PeerOf(int member, Call call);

  uint64_t name_hash_ = 0;
  GlobalRankOf global_rank_of_;
};

}  // namespace cpu_half
