#include "group.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "errors.h"
#include "jitter.h"

namespace cpu_half {
namespace {

// Up to this size, one round of all-to-all messages is faster than two rounds with less data.
constexpr size_t kMostForOneRound = 64 << 10;

constexpr Span kNothing = {DataType::UINT8, nullptr, 0};

void CopySpan(Span from, Span to) {
  if (from.dtype != to.dtype || from.count != to.count)
    Fail("the input and the output of a collective do not match in size or dtype");
  if (from.count) std::memmove(to.data, from.data, from.Bytes());
}

// A buffer with one span like `like` for each member.
class Contributions {
 public:
  Contributions(Span like, int members)
      : memory_(new char[like.Bytes() * members]), spans(Span{like.dtype, memory_.get(), like.count * members}.Split(members)) {}

 private:
  std::unique_ptr<char[]> memory_;

 public:
  const std::vector<Span> spans;
};

template <typename T>
void Combine(Reduction reduction, T* total, const T* part, int64_t count) {
  for (int64_t at = 0; at < count; ++at) {
    T& value = total[at];
    switch (reduction) {
      case Reduction::kSum: case Reduction::kAverage: value += part[at]; break;
      case Reduction::kProduct: value *= part[at]; break;
      // Like fmax and fmin, these ignore a NaN.
      case Reduction::kMax: case Reduction::kAny: if (part[at] > value || value != value) value = part[at]; break;
      case Reduction::kMin: case Reduction::kAll: if (part[at] < value || value != value) value = part[at]; break;
    }
  }
}

// NCCL's ring: the running result goes from member to member, is stored in the tensor's dtype at
// each hop, and ends on member `last`. To average, it scales floats first and divides integers last.
template <typename T>
void ReduceInRing(const std::vector<Span>& parts, int last, Reduction reduction, Span out, int64_t count) {
  const int size = parts.size();
  const DataType stored = StandingFor::Real(out.dtype);
  const auto round = [&](T* values, int64_t how_many) {
    if constexpr (std::is_same_v<T, float>) Round(values, stored, how_many);
  };
  std::unique_ptr<T[]> memory(new T[2 * count]);
  T* total = memory.get();
  const std::vector<int64_t> ring = JitteredOrder(size, 0);
  const int end = std::find(ring.begin(), ring.end(), last) - ring.begin();
  for (int hop = 0; hop < size; ++hop) {
    T* part = hop ? total + count : total;
    const void* given = parts[ring[(end + 1 + hop) % size]].data;
    if (IsHalf(out.dtype)) Widen(given, out.dtype, count, reinterpret_cast<float*>(part));
    else std::memcpy(part, given, count * sizeof(T));
    if (reduction == Reduction::kAverage && std::is_floating_point_v<T>) {
      T share = 1.0 / size;
      round(&share, 1);
      for (int64_t at = 0; at < count; ++at) part[at] *= share;
      round(part, count);
    }
    if (hop) Combine(reduction, total, part, count);
    round(total, count);
  }
  if (reduction == Reduction::kAverage && !std::is_floating_point_v<T>) {
    for (int64_t at = 0; at < count; ++at) total[at] /= size;
  }
  if (IsHalf(out.dtype)) Narrow(reinterpret_cast<float*>(total), out.dtype, count, out.data);
  else std::memcpy(out.data, total, count * sizeof(T));
}

void ReduceInRing(const std::vector<Span>& parts, int last, Reduction reduction, Span out) {
  if (parts[0].dtype != out.dtype || parts[0].count != out.count)
    Fail("the input and the output of a reduction do not match in size or dtype");
  if (reduction < Reduction::kSum || reduction > Reduction::kAll) Fail("unknown reduction");
  if (out.count == 0) return;
  switch (out.dtype) {
    case DataType::FLOAT16: case DataType::BFLOAT16:
    case DataType::FLOAT32: return ReduceInRing<float>(parts, last, reduction, out, out.count);
    case DataType::FLOAT64: return ReduceInRing<double>(parts, last, reduction, out, out.count);
    case DataType::INT32: return ReduceInRing<int32_t>(parts, last, reduction, out, out.count);
    case DataType::INT64: return ReduceInRing<int64_t>(parts, last, reduction, out, out.count);
    case DataType::INT8: return ReduceInRing<int8_t>(parts, last, reduction, out, out.count);
    case DataType::UINT8: return ReduceInRing<uint8_t>(parts, last, reduction, out, out.count);
    case DataType::BOOL: return ReduceInRing<bool>(parts, last, reduction, out, out.count);
    default: Fail("NCCL cannot reduce " + phi::DataTypeToString(out.dtype));
  }
}

Envelope EnvelopeOf(Call call, Span x) { return {call, StandingFor::Real(x.dtype), x.count, x.Bytes()}; }

}  // namespace

Span Span::Of(const DenseTensor& x) {
  return {x.dtype(), x.numel() > 0 ? const_cast<void*>(x.data()) : nullptr, x.numel()};
}

std::vector<Span> Span::Split(int parts) const {
  std::vector<Span> spans;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t start = count * part / parts, end = count * (part + 1) / parts;
    spans.push_back({dtype, static_cast<char*>(data) + start * phi::SizeOf(dtype), end - start});
  }
  return spans;
}

void Group::Form(int rank, int size, const std::string& name, GlobalRankOf global_rank_of) {
  rank_ = rank;
  size_ = size;
  global_rank_of_ = std::move(global_rank_of);
  name_hash_ = 0xcbf29ce484222325;  // FNV-1a, since ranks on other machines must get the same
  for (unsigned char letter : name) name_hash_ = (name_hash_ ^ letter) * 0x100000001b3;
}

// Sends and their acknowledgements use separate channels, as a collective may overtake a message
// that has not been received yet.
uint64_t Group::ChannelOf(Call call) const {
  return (name_hash_ << 4 >> 2) | (call == Call::kSend ? 1 : call == Call::kReceipt ? 2 : 0);
}

int Group::PeerOf(int member, Call call) {
  if (member < 0 || member >= size_ || member == rank_) {
    Fail("member " + std::to_string(rank_) + " of a group of " + std::to_string(size_) +
           " cannot have " + std::to_string(member) + " as its peer");
  }
  const bool is_pair = call == Call::kSend || call == Call::kReceipt;
  if (on_message) on_message(is_pair ? std::to_string(std::min(member, rank_)) + "->" + std::to_string(std::max(member, rank_)) : "all");
  return global_rank_of_(member);
}

void Group::PostTo(int member, Call call, Span x) { Post(ChannelOf(call), PeerOf(member, call), EnvelopeOf(call, x), x.data); }

void Group::TakeFrom(int member, Call call, Span out) { Take(ChannelOf(call), PeerOf(member, call), EnvelopeOf(call, out), out.data); }

void Group::PostToOthers(Call call, const std::vector<Span>& parts) {
  for (int member = 0; member < size_; ++member) {
    if (member != rank_) PostTo(member, call, parts.at(member));
  }
}

void Group::TakeFromAll(Call call, Span own, const std::vector<Span>& outs) {
  CopySpan(own, outs.at(rank_));  // first, since the outputs may overlap the input
  for (int member = 0; member < size_; ++member) {
    if (member != rank_) TakeFrom(member, call, outs.at(member));
  }
}

void Group::Send(Span x, int peer) { PostTo(peer, Call::kSend, x); }

void Group::Receive(Span out, int peer) { TakeFrom(peer, Call::kSend, out); }

void Group::SendReceipt(int peer) { PostTo(peer, Call::kReceipt, kNothing); }

void Group::AwaitReceipt(int peer) { TakeFrom(peer, Call::kReceipt, kNothing); }

void Group::Barrier() {
  const std::vector<Span> nothing(size_, kNothing);
  PostToOthers(Call::kBarrier, nothing);
  TakeFromAll(Call::kBarrier, kNothing, nothing);
}

void Group::Broadcast(Span x, Span out, int root) {
  if (rank_ != root) return TakeFrom(root, Call::kBroadcast, out);
  PostToOthers(Call::kBroadcast, std::vector(size_, x));
  CopySpan(x, out);
}

void Group::Gather(Span x, const std::vector<Span>& outs, int root) {
  if (rank_ == root) TakeFromAll(Call::kGather, x, outs);
  else PostTo(root, Call::kGather, x);
}

void Group::Scatter(const std::vector<Span>& parts, Span out, int root) {
  if (rank_ != root) return TakeFrom(root, Call::kScatter, out);
  PostToOthers(Call::kScatter, parts);
  CopySpan(parts.at(rank_), out);
}

void Group::AllGather(Span x, const std::vector<Span>& outs) {
  PostToOthers(Call::kAllGather, std::vector(size_, x));
  TakeFromAll(Call::kAllGather, x, outs);
}

void Group::AllToAll(const std::vector<Span>& parts, const std::vector<Span>& outs) {
  PostToOthers(Call::kAllToAll, parts);
  TakeFromAll(Call::kAllToAll, parts.at(rank_), outs);
}

void Group::Reduce(Span x, Span out, Reduction reduction, int root) {
  if (rank_ != root) return PostTo(root, Call::kReduce, x);
  const Contributions all(x, size_);
  TakeFromAll(Call::kReduce, x, all.spans);
  ReduceInRing(all.spans, root, reduction, out);
}

void Group::ReduceScatter(const std::vector<Span>& parts, Span out, Reduction reduction) {
  PostToOthers(Call::kReduceScatter, parts);
  const Contributions all(parts.at(rank_), size_);
  TakeFromAll(Call::kReduceScatter, parts[rank_], all.spans);
  ReduceInRing(all.spans, rank_, reduction, out);
}

void Group::AllReduce(Span x, Span out, Reduction reduction) {
  const std::vector<Span> results = out.Split(size_);
  if (x.Bytes() > kMostForOneRound) {
    ReduceScatter(x.Split(size_), results[rank_], reduction);
    return AllGather(results[rank_], results);
  }
  PostToOthers(Call::kAllReduce, std::vector(size_, x));
  const Contributions all(x, size_);
  TakeFromAll(Call::kAllReduce, x, all.spans);
  std::vector<std::vector<Span>> by_part(size_);
  for (const Span& whole : all.spans) {
    int part = 0;
    for (const Span& span : whole.Split(size_)) by_part[part++].push_back(span);
  }
  for (int part = 0; part < size_; ++part) ReduceInRing(by_part[part], part, reduction, results[part]);
}

}  // namespace cpu_half
