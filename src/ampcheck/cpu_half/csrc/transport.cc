#include "transport.h"

#include <cstdlib>
#include <string>

#include "errors.h"
#include "wire.h"

namespace cpu_half {
namespace {

Wire* wire = nullptr;  // never freed, since its threads outlive the static destructors

// Two launchers on loopback count as two machines, so that tests can cover that path.
bool IsOneMachine() {
  const char* machines = std::getenv("PADDLE_NNODES");
  return is_loopback_only && (!machines || std::atoi(machines) <= 1);
}

std::string Describe(const Envelope& envelope) {
  static const char* const kNames[] = {"send or recv", "all_gather", "all_reduce", "all_to_all", "barrier",
                                       "broadcast", "gather", "reduce", "reduce_scatter", "scatter", "receipt"};
  const std::string call = kNames[static_cast<int>(envelope.call)];
  if (envelope.call == Call::kBarrier) return call;
  return call + " with " + std::to_string(envelope.count) + " " + phi::DataTypeToString(envelope.dtype) + " values";
}

}  // namespace

extern "C" void cpu_half_set_loopback_only(bool value) { is_loopback_only = value; }

void JoinWorld(const std::shared_ptr<phi::distributed::Store>& store, int rank, int size) {
  if (!wire) wire = (IsOneMachine() ? JoinOverUnixSockets : JoinOverGloo)(store, rank, size);
}

void Post(uint64_t channel, int peer, const Envelope& envelope, const void* data) { wire->Send(channel, peer, envelope, data); }

void Take(uint64_t channel, int peer, const Envelope& expected, void* data) {
  const Envelope found = wire->Receive(channel, peer, expected, data);
  if (found == expected) return;
  Fail("The ranks disagree: this one is in " + Describe(expected) + ", and rank " + std::to_string(peer) + " in " +
       Describe(found) + ". On GPUs that hangs or mixes up data.");
}

}  // namespace cpu_half
