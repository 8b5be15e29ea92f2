// The wire between ranks on one machine: a Unix socket for each pair, which the calling thread
// reads and writes. Gloo hands each message to a thread of its own and has it acknowledged, and
// for the small tensors of a test that costs more than the op.
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "errors.h"
#include "wire.h"

namespace cpu_half {
namespace {

// Poll before sleeping: a reply often arrives sooner than an idle core can be woken.
constexpr std::chrono::microseconds kTimeBeforeSleep(300);
constexpr int kMillisecondsOfShortWait = 200;

struct Header {
  uint64_t channel;
  Envelope envelope;
};

int Checked(int result, const char* what) {
  if (result < 0) Fail(std::string("cannot ") + what + " a socket between ranks: " + std::strerror(errno));
  return result;
}

// During a long wait the thread is renamed, so that `top` and launch/stalls.py can see that it
// waits.
void SleepUntilReadable(int socket) {
  pollfd readable = {socket, POLLIN};
  if (poll(&readable, 1, kMillisecondsOfShortWait)) return;
  char name[16] = {};
  prctl(PR_GET_NAME, name);
  prctl(PR_SET_NAME, "waits-for-rank");
  poll(&readable, 1, -1);
  prctl(PR_SET_NAME, name);
}

// These two return false once the peer has disconnected.
bool ReadAll(int socket, void* into, size_t bytes) {
  const auto sleep_after = std::chrono::steady_clock::now() + kTimeBeforeSleep;
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = recv(socket, static_cast<char*>(into) + done, bytes - done, MSG_DONTWAIT);
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EAGAIN) {
      return false;
    } else if (std::chrono::steady_clock::now() < sleep_after) {
      sched_yield();
    } else {
      SleepUntilReadable(socket);
    }
  }
  return true;
}

bool WriteAll(int socket, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = send(socket, static_cast<const char*>(from) + done, bytes - done, MSG_NOSIGNAL);
    if (count >= 0) done += count;
    else if (errno != EINTR) return false;
  }
  return true;
}

// The connection to one peer. Any thread may use it: a static graph's executor has several.
class Link {
 public:
  Link(int socket, int peer) : socket_(socket), peer_(peer) {}

  void Send(const Header& header, const void* data) {
    std::string frame(reinterpret_cast<const char*>(&header), sizeof header);
    if (header.envelope.bytes) frame.append(static_cast<const char*>(data), header.envelope.bytes);
    std::lock_guard lock(out_mutex_);
    if (backlog_.empty()) {
      const ssize_t count = send(socket_, frame.data(), frame.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      if (count == static_cast<ssize_t>(frame.size())) return;
      if (count < 0 && errno != EAGAIN) FailAsClosed();
      if (count > 0) frame.erase(0, count);
      std::thread([this] { WriteBacklog(); }).detach();
    }
    backlog_.push_back(std::move(frame));
  }

  Envelope Receive(uint64_t channel, const Envelope& expected, void* data) {
    std::unique_lock lock(in_mutex_);
    std::deque<Message>& queue = arrived_[channel];
    while (queue.empty()) {
      if (is_closed_) FailAsClosed();
      if (has_reader_) arrival_.wait(lock);
      else ReadOne(lock);
    }
    const Message message = std::move(queue.front());
    queue.pop_front();
    if (message.envelope == expected && expected.bytes) std::memcpy(data, message.data.get(), expected.bytes);
    return message.envelope;
  }

  void Drain(std::chrono::steady_clock::time_point deadline) {
    std::unique_lock lock(out_mutex_);
    written_.wait_until(lock, deadline, [this] { return backlog_.empty(); });
  }

 private:
  struct Message {
    Envelope envelope;
    std::unique_ptr<char[]> data;
  };

  // launch/failures.py recognizes this text as a lost peer, and looks for the cause in other ranks.
  [[noreturn]] void FailAsClosed() const { Fail("Connection closed by peer: rank " + std::to_string(peer_) + " has ended"); }

  // One thread reads at a time, for whichever channel the next message is on.
  void ReadOne(std::unique_lock<std::mutex>& lock) {
    has_reader_ = true;
    lock.unlock();
    Header header;
    std::unique_ptr<char[]> data;
    if (ReadAll(socket_, &header, sizeof header)) data.reset(new char[header.envelope.bytes]);
    const bool is_whole = data && ReadAll(socket_, data.get(), header.envelope.bytes);
    lock.lock();
    if (is_whole) arrived_[header.channel].push_back({header.envelope, std::move(data)});
    is_closed_ = !is_whole;
    has_reader_ = false;
    arrival_.notify_all();
  }

  // Writes the data that did not fit in the socket's buffer, so that two ranks can both send first.
  void WriteBacklog() {
    std::unique_lock lock(out_mutex_);
    while (!backlog_.empty()) {
      const std::string& frame = backlog_.front();
      lock.unlock();
      const bool is_open = WriteAll(socket_, frame.data(), frame.size());
      lock.lock();
      if (is_open) backlog_.pop_front();
      else backlog_.clear();  // the next call to that peer reports it
    }
    written_.notify_all();
  }

  const int socket_, peer_;

  std::mutex out_mutex_;
  std::condition_variable written_;
  std::deque<std::string> backlog_;

  std::mutex in_mutex_;
  std::condition_variable arrival_;
  std::map<uint64_t, std::deque<Message>> arrived_;
  bool has_reader_ = false, is_closed_ = false;
};

// Anyone may connect to a socket in the abstract namespace.
bool IsSameUser(int socket) {
  ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

int NewSocket() { return Checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "open"); }

class UnixWire : public Wire {
 public:
  // Each rank connects to the lower ones, and is connected to by the higher ones.
  UnixWire(phi::distributed::Store& store, int rank, int size) : links_(size) {
    const auto key_of = [](int member) { return "cpu_half/socket/" + std::to_string(member); };
    const int listener = NewSocket();
    store.set(key_of(rank), Listen(listener));
    for (int peer = 0; peer < rank; ++peer) Connect(store.get(key_of(peer)), rank, peer);
    for (int missing = size - 1 - rank; missing > 0;) missing -= Accept(listener, rank);
    close(listener);
  }

  void Send(uint64_t channel, int peer, const Envelope& envelope, const void* data) override {
    LinkTo(peer).Send({channel, envelope}, data);
  }

  Envelope Receive(uint64_t channel, int peer, const Envelope& expected, void* data) override {
    return LinkTo(peer).Receive(channel, expected, data);
  }

  void Drain() {
    if (getpid() != owner_) return;  // a forked child, which has neither the threads nor the sends
    const auto deadline = std::chrono::steady_clock::now() + kTimeToDrain;
    for (const auto& link : links_) {
      if (link) link->Drain(deadline);
    }
  }

 private:
  // Listens on an abstract address that the kernel picks, and returns it.
  static std::vector<uint8_t> Listen(int listener) {
    sockaddr_un address = {AF_UNIX};
    socklen_t size = sizeof address;
    Checked(bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address.sun_family), "bind");
    Checked(listen(listener, SOMAXCONN), "listen on");
    Checked(getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size), "name");
    return {reinterpret_cast<uint8_t*>(&address), reinterpret_cast<uint8_t*>(&address) + size};
  }

  void Connect(const std::vector<uint8_t>& address, int rank, int peer) {
    const int socket = NewSocket();
    if (connect(socket, reinterpret_cast<const sockaddr*>(address.data()), address.size()) || !IsSameUser(socket) ||
        !WriteAll(socket, &rank, sizeof rank))
      Fail("Connection closed by peer: rank " + std::to_string(peer) + " has ended, or is not on this machine");
    links_[peer] = std::make_unique<Link>(socket, peer);
  }

  bool Accept(int listener, int rank) {
    const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (socket < 0 && errno == EINTR) return false;
    int peer;
    const bool is_awaited = IsSameUser(Checked(socket, "accept")) && ReadAll(socket, &peer, sizeof peer) &&
                            peer > rank && peer < static_cast<int>(links_.size()) && !links_[peer];
    if (is_awaited) links_[peer] = std::make_unique<Link>(socket, peer);
    else close(socket);
    return is_awaited;
  }

  Link& LinkTo(int peer) {
    if (peer < 0 || peer >= static_cast<int>(links_.size()) || !links_[peer]) Fail("there is no other rank " + std::to_string(peer));
    return *links_[peer];
  }

  const pid_t owner_ = getpid();
  std::vector<std::unique_ptr<Link>> links_;
};

}  // namespace

Wire* JoinOverUnixSockets(const std::shared_ptr<phi::distributed::Store>& store, int rank, int size) {
  static UnixWire* const joined = new UnixWire(*store, rank, size);
  std::atexit([] { joined->Drain(); });
  return joined;
}

}  // namespace cpu_half
