#include "links/cuda/communicator.h"

#include "base/errors.h"

namespace troupe::links::cuda {
namespace {

/// A parked transfer holds a multiprocessor for each channel, and each costs about 9 MiB for each peer.
constexpr int channels_max = 8;

bool failed(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

void check_nccl(ncclResult_t result, std::string_view action) {
  if (!failed(result)) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  lose_device("NCCL could not {}: {}{}{}", action, ncclGetErrorString(result), detail.empty() ? "" : ": ",
              detail);
}

ncclResult_t post(const Communicator::Transfer& transfer, ncclComm_t communicator, cudaStream_t stream) {
  const auto [direction, peer, bytes] = transfer;
  return direction == Communicator::Transfer::Direction::send
             ? ncclSend(bytes.data(), bytes.size(), ncclUint8, peer, communicator, stream)
             : ncclRecv(bytes.data(), bytes.size(), ncclUint8, peer, communicator, stream);
}

}  // namespace

ncclUniqueId Communicator::make_id() {
  ncclUniqueId id;
  check_nccl(ncclGetUniqueId(&id), "start");
  return id;
}

Communicator::Communicator(const ncclUniqueId& id, int rank, int rank_count) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.maxCTAs = channels_max;
  ncclComm_t communicator = nullptr;
  const ncclResult_t result = ncclCommInitRankConfig(&communicator, rank_count, id, rank, &config);
  handle_.reset(communicator);
  check_nccl(result, "join the other GPUs");
}

bool Communicator::ready() {
  ncclResult_t state = ncclSuccess;
  check_nccl(ncclCommGetAsyncError(handle_.get(), &state), "report its state");
  check_nccl(state, "reach another GPU");
  return state == ncclSuccess;
}

void Communicator::enqueue(std::span<const Transfer> transfers, memory::Stream& stream) {
  cudaStream_t cuda_stream = memory::cuda::handle_of(stream);
  check_nccl(ncclGroupStart(), "start a transfer");
  ncclResult_t posted = ncclSuccess;
  for (const Transfer& transfer : transfers) {
    if (!failed(posted)) posted = post(transfer, handle_.get(), cuda_stream);
  }
  // The group belongs to the thread, so it is closed even after a failure.
  const ncclResult_t closed = ncclGroupEnd();
  check_nccl(failed(posted) ? posted : closed, "start a transfer");
}

bool Communicator::leave() {
  if (!ready()) return false;
  if (!leaving_) {
    leaving_ = true;
    check_nccl(ncclCommFinalize(handle_.get()), "leave the other GPUs");
    return false;
  }
  check_nccl(ncclCommDestroy(handle_.release()), "leave the other GPUs");
  return true;
}

}  // namespace troupe::links::cuda
