// The collectives that the CPU wheel leaves unimplemented: as kernels, for reshard, and for Python.

#include "errors.h"
#include "group.h"
#include "overrides.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "parts.h"
#include "reference.h"
#include "streams.h"

namespace cpu_half {
namespace {

using phi::CPUContext;

Group& GroupOf(const CPUContext& context) {
  if (!context.GetCommContext()) Fail("this collective has no communicator");
  return *static_cast<Group*>(context.GetCommContext());
}

Span Allocated(const CPUContext& context, const phi::DDim& dims, DataType dtype, DenseTensor* out) {
  context.Alloc(&out->Resize(dims), dtype);
  return Span::Of(*out);
}

struct Shape {
  int64_t rank, sizes[phi::DDim::kMaxRank];
  Span AsSpan() { return {DataType::INT64, this, 1 + phi::DDim::kMaxRank}; }
};

void SendTensor(const CPUContext& context, const DenseTensor& x, int peer, bool with_shape) {
  if (with_shape) {
    Shape shape = {x.dims().size()};
    std::copy_n(x.dims().Get(), shape.rank, shape.sizes);
    GroupOf(context).Send(shape.AsSpan(), peer);
  }
  GroupOf(context).Send(Span::Of(x), peer);
}

void ReceiveTensor(const CPUContext& context, int peer, DataType dtype, const std::vector<int>&, bool with_shape,
                   DenseTensor* out) {
  phi::DDim dims = out->dims();
  if (with_shape) {
    Shape shape;
    GroupOf(context).Receive(shape.AsSpan(), peer);
    dims = phi::DDim(shape.sizes, shape.rank);
  }
  GroupOf(context).Receive(Allocated(context, dims, dtype, out), peer);
}

void ReduceScatterRows(const CPUContext& context, const DenseTensor& x, int members, DenseTensor* out) {
  phi::DDim dims = x.dims();
  if (dims[0] % members) Fail("reduce_scatter: the rows do not divide among the ranks");
  dims[0] /= members;
  const DenseTensor whole = x;  // `out` may be `x`
  GroupOf(context).ReduceScatter(Span::Of(whole).Split(members), Allocated(context, dims, x.dtype(), out), Reduction::kSum);
}

void AllToAllRows(const CPUContext& context, const DenseTensor& x, DenseTensor* out) {
  Group& group = GroupOf(context);
  if (x.dims()[0] % group.GetSize()) Fail("all_to_all: the rows do not divide among the ranks");
  group.AllToAll(Span::Of(x).Split(group.GetSize()), Allocated(context, x.dims(), x.dtype(), out).Split(group.GetSize()));
}

// A tensor's memory, as groups.py passes it.
struct Memory {
  const char* dtype;
  void* data;
  int64_t count;

  Span AsSpan() const {
    for (int number = 1; number < static_cast<int>(DataType::NUM_DATA_TYPES); ++number) {
      if (phi::DataTypeToString(DataType(number)) == dtype) return {DataType(number), data, count};
    }
    Fail(std::string("unknown dtype ") + dtype);
  }
};

std::vector<Span> SpansOf(const Memory* parts, int count) {
  std::vector<Span> spans;
  for (int at = 0; at < count; ++at) spans.push_back(parts[at].AsSpan());
  return spans;
}

Group& GroupWithId(int id) {
  return *static_cast<Group*>(phi::distributed::CommContextManager::GetInstance().Get(std::to_string(id)));
}

// These three serve fleet's tensor-parallel layers, which split the last dim.
void Identity(const CPUContext& context, const DenseTensor& x, int, bool, bool, DenseTensor* out) {
  const DenseTensor given = x;  // `out` may be `x`
  const Span copy = Allocated(context, given.dims(), given.dtype(), out);
  std::memmove(copy.data, given.data(), copy.Bytes());
}

void OwnColumns(const CPUContext& context, const DenseTensor& x, int rank, int members, bool, DenseTensor* out) {
  phi::DDim dims = x.dims();
  int64_t& width = dims[dims.size() - 1];
  if (width % members) Fail("c_split: the columns do not divide among the ranks");
  width /= members;
  const auto parts = Span::Of(x).Split(x.numel() / width), rows = Allocated(context, dims, x.dtype(), out).Split(parts.size() / members);
  for (size_t row = 0; row < rows.size(); ++row) std::memcpy(rows[row].data, parts[row * members + rank].data, rows[row].Bytes());
}

void AllColumns(const CPUContext& context, const DenseTensor& x, int, int members, int ring, bool, bool, DenseTensor* out) {
  phi::DDim dims = x.dims();
  const int64_t rows = x.numel() / dims[dims.size() - 1];
  dims[dims.size() - 1] *= members;
  DenseTensor by_rank;
  const Span gathered = Allocated(context, dims, x.dtype(), &by_rank);
  GroupWithId(ring).AllGather(Span::Of(x), gathered.Split(members));
  const auto from = gathered.Split(rows * members), to = Allocated(context, dims, x.dtype(), out).Split(rows * members);
  for (size_t at = 0; at < to.size(); ++at) std::memcpy(to[at].data, from[at % members * rows + at / members].data, to[at].Bytes());
}

}  // namespace

void InstallCommunicationKernels() {
  using Context = phi::KernelContext;
  static const auto cpu = [](Context* c) -> const CPUContext& { return c->GetDeviceContext<CPUContext>(); };
  static const auto input = [](Context* c) -> const DenseTensor& { return c->InputAt<DenseTensor>(0); };
  static const auto output = [](Context* c) { return c->MutableOutputAt<DenseTensor>(0); };
  const phi::KernelFn send = [](Context* c) {
    SendTensor(cpu(c), input(c), c->AttrAt<int>(0), c->AttrAt<bool>(1));
    AfterSend(cpu(c), Span::Of(input(c)), c->AttrAt<int>(0));
  };
  const phi::KernelFn receive = [](Context* c) {
    BeforeReceive(cpu(c));
    ReceiveTensor(cpu(c), c->AttrAt<int>(0), c->AttrAt<DataType>(1), {}, c->AttrAt<bool>(3), output(c));
    AfterReceive(cpu(c), Span::Of(*output(c)), c->AttrAt<int>(0));
  };
  const phi::KernelFn reduce_scatter = [](Context* c) { ReduceScatterRows(cpu(c), input(c), c->AttrAt<int>(0), output(c)); };
  const phi::KernelFn all_to_all = [](Context* c) { AllToAllRows(cpu(c), input(c), output(c)); };
  for (DataType dtype : {DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32, DataType::FLOAT64, DataType::INT8,
                         DataType::UINT8, DataType::INT32, DataType::INT64, DataType::BOOL}) {
    Register("p_send", dtype, send, reinterpret_cast<void*>(&SendTensor));
    Register("p_recv", dtype, receive, reinterpret_cast<void*>(&ReceiveTensor));
    Register("reduce_scatter", dtype, reduce_scatter, reinterpret_cast<void*>(&ReduceScatterRows));
    Register("all_to_all", dtype, all_to_all, reinterpret_cast<void*>(&AllToAllRows));
    reference::Add<&Identity>("c_identity", {dtype});
    reference::Add<&OwnColumns>("c_split", {dtype});
    reference::Add<&AllColumns>("c_concat", {dtype});
  }
}

// `parts`, and all_to_all's `outs`, have one entry for each member of the group.
extern "C" const char* cpu_half_reduce_scatter(int id, const void* parts, const void* out, int reduction) {
  return ErrorOf([&] {
    Group& group = GroupWithId(id);
    group.ReduceScatter(SpansOf(static_cast<const Memory*>(parts), group.GetSize()),
                        static_cast<const Memory*>(out)->AsSpan(), Reduction(reduction));
  });
}

extern "C" const char* cpu_half_all_to_all(int id, const void* parts, const void* outs) {
  return ErrorOf([&] {
    Group& group = GroupWithId(id);
    group.AllToAll(SpansOf(static_cast<const Memory*>(parts), group.GetSize()),
                   SpansOf(static_cast<const Memory*>(outs), group.GetSize()));
  });
}

extern "C" const char* cpu_half_send_receipt(int id, int peer) {
  return ErrorOf([&] { GroupWithId(id).SendReceipt(peer); });
}

extern "C" const char* cpu_half_await_receipt(int id, int peer) {
  return ErrorOf([&] { GroupWithId(id).AwaitReceipt(peer); });
}

}  // namespace cpu_half

// Dygraph's reshard calls these directly, not through the registry. On a GPU its send runs on the
// compute stream, so a send that is never received hangs the rank. It must hang here too.
namespace phi {
template <typename T, typename Context>
void PSendKernel(const Context& context, const DenseTensor& x, int peer, bool with_shape) {
  cpu_half::SendTensor(context, x, peer, with_shape);
  cpu_half::GroupOf(context).AwaitReceipt(peer);
}
template <typename T, typename Context>
void PRecvKernel(const Context& context, int peer, DataType dtype, const std::vector<int>& shape, bool with_shape,
                 DenseTensor* out) {
  cpu_half::ReceiveTensor(context, peer, dtype, shape, with_shape, out);
  cpu_half::GroupOf(context).SendReceipt(peer);
}
template <typename T, typename Context>
void ReduceScatterKernel(const Context& context, const DenseTensor& x, int members, DenseTensor* out) {
  cpu_half::ReduceScatterRows(context, x, members, out);
}
template <typename T, typename Context>
void AllToAllKernel(const Context& context, const DenseTensor& x, DenseTensor* out) {
  cpu_half::AllToAllRows(context, x, out);
}

#define CPU_HALF_OVERRIDE_KERNELS(T)                                                                           \
  template void PSendKernel<T>(const CPUContext&, const DenseTensor&, int, bool);                              \
  template void PRecvKernel<T>(const CPUContext&, int, DataType, const std::vector<int>&, bool, DenseTensor*); \
  template void ReduceScatterKernel<T>(const CPUContext&, const DenseTensor&, int, DenseTensor*);              \
  template void AllToAllKernel<T>(const CPUContext&, const DenseTensor&, DenseTensor*);                        \
  static const cpu_half::Override overrides_for_##T[] = {                                                      \
      {"PSendKernel<" #T ">", &PSendKernel<T, CPUContext>},                                                    \
      {"PRecvKernel<" #T ">", &PRecvKernel<T, CPUContext>},                                                    \
      {"ReduceScatterKernel<" #T ">", &ReduceScatterKernel<T, CPUContext>},                                    \
      {"AllToAllKernel<" #T ">", &AllToAllKernel<T, CPUContext>}};
CPU_HALF_OVERRIDE_KERNELS(float)
CPU_HALF_OVERRIDE_KERNELS(double)
CPU_HALF_OVERRIDE_KERNELS(int)
CPU_HALF_OVERRIDE_KERNELS(int64_t)
CPU_HALF_OVERRIDE_KERNELS(uint8_t)
CPU_HALF_OVERRIDE_KERNELS(bool)
}  // namespace phi
