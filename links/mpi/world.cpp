#include "links/mpi/world.h"

#include <mpi.h>

#include <array>

#include "base/errors.h"

namespace troupe::links::mpi {
namespace {

void check(int result, std::string_view action) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  lose_device("MPI could not {}: {}", action, text.data());
}

/// A number of bytes as MPI takes it, whose counts end at 2 GiB.
struct Extent : Immovable {
  explicit Extent(std::size_t size) {
    constexpr std::size_t block = std::size_t{1} << 30U;
    count = static_cast<int>(size <= block ? size : 1);
    if (size <= block) return;
    std::vector<int> lengths;
    std::vector<MPI_Aint> starts;
    for (std::size_t start = 0; start < size; start += block) {
      lengths.push_back(static_cast<int>(std::min(block, size - start)));
      starts.push_back(static_cast<MPI_Aint>(start));
    }
    check(MPI_Type_create_hindexed(static_cast<int>(lengths.size()), lengths.data(), starts.data(), MPI_BYTE,
                                   &type),
          "describe a message");
    check(MPI_Type_commit(&type), "describe a message");
  }

  ~Extent() {
    if (type != MPI_BYTE) MPI_Type_free(&type);  // A transfer keeps its own hold on it.
  }

  int count = 0;
  MPI_Datatype type = MPI_BYTE;
};

/// Returns whether it was this call that started MPI.
bool start() {
  int has_started = 0;
  int has_ended = 0;
  MPI_Initialized(&has_started);
  MPI_Finalized(&has_ended);
  if (has_ended != 0) refuse("MPI has ended in this process, and cannot start again");
  int level = MPI_THREAD_SINGLE;
  if (has_started == 0) {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level), "start");
    return true;
  }
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_MULTIPLE) {
    refuse(
        "troupe calls MPI from a thread of its own, so a program that starts MPI itself must ask "
        "MPI_Init_thread for MPI_THREAD_MULTIPLE");
  }
  return false;
}

class World final : public Transport {
 public:
  World() {
    check(MPI_Comm_dup(MPI_COMM_WORLD, &communicator_), "join the other ranks");
    check(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN), "join the other ranks");
  }

  Topology topology() const override {
    Topology topology;
    int count = 0;
    MPI_Comm_rank(communicator_, &topology.rank);
    MPI_Comm_size(communicator_, &count);
    MPI_Comm neighbours = MPI_COMM_NULL;
    check(MPI_Comm_split_type(communicator_, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &neighbours),
          "find the ranks of this machine");
    int first_neighbour = topology.rank;
    check(MPI_Bcast(&first_neighbour, 1, MPI_INT, 0, neighbours), "find the ranks of this machine");
    MPI_Comm_free(&neighbours);
    topology.machines.resize(count);
    check(MPI_Allgather(&first_neighbour, 1, MPI_INT, topology.machines.data(), 1, MPI_INT, communicator_),
          "list the machines");
    return topology;
  }

  void send(Channel channel, std::span<const std::byte> bytes, Ticket ticket) override {
    const Extent extent{bytes.size()};
    check(MPI_Isend(bytes.data(), extent.count, extent.type, channel.peer, channel.tag, communicator_,
                    track(ticket)),
          "send");
  }

  std::optional<Arrival> probe() override {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    check(MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, communicator_, &found, &message, &status),
          "look for messages");
    if (found == 0) return std::nullopt;
    MPI_Count count = 0;
    MPI_Get_elements_x(&status, MPI_BYTE, &count);
    const auto size = static_cast<std::size_t>(count);
    return Arrival{{status.MPI_SOURCE, status.MPI_TAG},
                   size,
                   [this, message, size](std::byte* room, Ticket ticket) mutable {
                     const Extent extent{size};
                     check(MPI_Imrecv(room, extent.count, extent.type, &message, track(ticket)), "receive");
                   }};
  }

  std::vector<Ticket> progress() override {
    std::vector<Ticket> finished;
    if (requests_.empty()) return finished;
    int count = 0;
    places_.resize(requests_.size());
    check(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, places_.data(),
                       MPI_STATUSES_IGNORE),
          "finish a transfer");
    std::vector<Ticket> unfinished;
    for (std::size_t place = 0; place < requests_.size(); ++place)
      (requests_[place] == MPI_REQUEST_NULL ? finished : unfinished).push_back(tickets_[place]);
    tickets_ = std::move(unfinished);
    std::erase(requests_, MPI_REQUEST_NULL);
    return finished;
  }

  void leave() override {
    check(MPI_Comm_free(&communicator_), "leave the other ranks");
    if (owns_mpi_) check(MPI_Finalize(), "end");
  }

 private:
  MPI_Request* track(Ticket ticket) {
    tickets_.push_back(ticket);
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  bool owns_mpi_ = start();
  MPI_Comm communicator_ = MPI_COMM_NULL;
  std::vector<MPI_Request> requests_;
  std::vector<Ticket> tickets_;  ///< Of each request.
  std::vector<int> places_;
};

}  // namespace

std::unique_ptr<Transport> open_world() { return std::make_unique<World>(); }

}  // namespace troupe::links::mpi
