// Breaks each kind of thing that a host device does, at many moments. The linker puts the wrappers below
// between the actors and the kernels, links and memory that they use, so the product has no hook for this.

#include <atomic>
#include <filesystem>

#include "links/host_link.h"
#include "pipeline/layouts.h"
#include "support/files.h"

namespace troupe::pipeline {
namespace {

enum class Mishap : std::uint8_t {
  opening,
  allocating,
  staging,
  uploading,
  downloading,
  making_a_stream,
  preparing,
  launching,
  sending,
  receiving,
  delivering
};

/// Counts the chances for one kind of mishap, and takes the `nth`. Only one exists at a time.
class Saboteur : Immovable {
 public:
  Saboteur(Mishap mishap, int nth, bool loses_device = false)
      : mishap_(mishap), nth_(nth), loses_device_(loses_device) {
    active = this;
  }
  ~Saboteur() { active = nullptr; }

  static void strike(Mishap mishap) {
    Saboteur* self = active;
    if (self == nullptr || mishap != self->mishap_ || ++self->chance_count != self->nth_) return;
    self->loses_device_ ? lose_device("sabotage") : fail("sabotage");
  }

  static inline std::atomic<Saboteur*> active = nullptr;
  static inline std::atomic<int> allocation_count = 0;  ///< Of those that have not been freed.
  std::atomic<int> chance_count = 0;

 private:
  Mishap mishap_;
  int nth_;
  bool loses_device_;
};

class FrailBackend final : public memory::Backend {
 public:
  explicit FrailBackend(std::unique_ptr<Backend> real) : Backend(real->device()), real_(std::move(real)) {}

  void activate() override { real_->activate(); }

  memory::Allocation allocate(Bytes bytes) override {
    Saboteur::strike(Mishap::allocating);
    return counted_until_freed(real_->allocate(bytes));
  }

  memory::Allocation allocate_staging(Bytes bytes) override {
    Saboteur::strike(Mishap::staging);
    return counted_until_freed(real_->allocate_staging(bytes));
  }

  void upload(std::span<std::byte> destination, const memory::ByteSource& source) override {
    Saboteur::strike(Mishap::uploading);
    real_->upload(destination, source);
  }

  void download(std::span<const std::byte> source, const memory::ByteSink& sink) override {
    Saboteur::strike(Mishap::downloading);
    real_->download(source, sink);
  }

  std::unique_ptr<memory::Stream> make_stream(const std::string& name) override {
    Saboteur::strike(Mishap::making_a_stream);
    return real_->make_stream(name);
  }

 private:
  static memory::Allocation counted_until_freed(memory::Allocation allocation) {
    if (!allocation) return allocation;
    ++Saboteur::allocation_count;
    return {allocation.release(), [free = allocation.get_deleter()](std::byte* start) {
              free(start);
              --Saboteur::allocation_count;
            }};
  }

  std::unique_ptr<Backend> real_;
};

class FrailKernel final : public kernels::Kernel {
 public:
  explicit FrailKernel(std::unique_ptr<Kernel> real) : real_(std::move(real)) {}

  void launch(const kernels::Arguments& arguments) const override {
    Saboteur::strike(Mishap::launching);
    real_->launch(arguments);
  }

 private:
  std::unique_ptr<Kernel> real_;
};

class FrailLibrary final : public kernels::Library {
 public:
  explicit FrailLibrary(std::unique_ptr<Library> real) : real_(std::move(real)) {}

  std::unique_ptr<kernels::Kernel> prepare(const kernels::Call& call) override {
    Saboteur::strike(Mishap::preparing);
    return std::make_unique<FrailKernel>(real_->prepare(call));
  }

 private:
  std::unique_ptr<Library> real_;
};

class FrailLink final : public links::HostLink {
 public:
  explicit FrailLink(std::unique_ptr<Link> real) : real_(std::move(real)) {}

  void start_send(memory::Stream& stream, const links::Message& message) override {
    Saboteur::strike(Mishap::sending);
    dynamic_cast<HostLink&>(*real_).start_send(stream, message);
  }

  void finish_send(memory::Stream& stream) override { dynamic_cast<HostLink&>(*real_).finish_send(stream); }

  bool receive(memory::Stream& stream, const links::Message& message) override {
    Saboteur::strike(Mishap::receiving);
    const bool is_enqueued = real_->receive(stream, message);
    stream.submit([] { Saboteur::strike(Mishap::delivering); });
    return is_enqueued;
  }

  void abort() override { real_->abort(); }

 private:
  std::unique_ptr<Link> real_;
};

}  // namespace

// CMakeLists.txt lists the same symbols.
#define OPEN_BACKEND "_ZN6troupe6memory12open_backendERKNS_6DeviceE"
#define OPEN_LIBRARY "_ZN6troupe7kernels12open_libraryERNS_6memory7BackendERNS1_6StreamE"
#define MAKE_HOST_LINK "_ZN6troupe5links14make_host_linkEv"

decltype(memory::open_backend) real_backend asm("__real_" OPEN_BACKEND), wrap_backend
    asm("__wrap_" OPEN_BACKEND);
decltype(kernels::open_library) real_library asm("__real_" OPEN_LIBRARY), wrap_library
    asm("__wrap_" OPEN_LIBRARY);
decltype(links::make_host_link) real_link asm("__real_" MAKE_HOST_LINK), wrap_link
    asm("__wrap_" MAKE_HOST_LINK);

std::unique_ptr<memory::Backend> wrap_backend(const Device& device) {
  Saboteur::strike(Mishap::opening);
  return Saboteur::active != nullptr ? std::make_unique<FrailBackend>(real_backend(device))
                                     : real_backend(device);
}

std::unique_ptr<kernels::Library> wrap_library(memory::Backend& backend, memory::Stream& stream) {
  auto real = real_library(backend, stream);
  return Saboteur::active != nullptr ? std::make_unique<FrailLibrary>(std::move(real)) : std::move(real);
}

std::unique_ptr<links::Link> wrap_link() {
  return Saboteur::active != nullptr ? std::make_unique<FrailLink>(real_link()) : real_link();
}

namespace {

std::ptrdiff_t open_file_count() {
  return std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {});
}

/// Runs `job` with the mishap at its first chance, its last, and others evenly between. Gives the errors.
std::vector<std::string> sweep(Mishap mishap, int moment_count, const std::function<void()>& job) {
  const int chance_count = [&] {
    const Saboteur idle{mishap, 0};
    job();
    return idle.chance_count.load();
  }();
  EXPECT_GT(chance_count, 0) << static_cast<int>(mishap);
  const std::ptrdiff_t file_count = open_file_count();
  moment_count = std::min(moment_count, chance_count);
  std::vector<std::string> errors;
  for (int moment = 0; moment < moment_count; ++moment) {
    const int nth = 1 + (chance_count - 1) * moment / std::max(moment_count - 1, 1);
    SCOPED_TRACE(fmt::format("chance {} of {} for mishap {}", nth, chance_count, static_cast<int>(mishap)));
    const Saboteur saboteur{mishap, nth};
    try {
      job();
      ADD_FAILURE() << "the job did not notice";
    } catch (const Error& error) {
      EXPECT_EQ(dynamic_cast<const Refusal*>(&error), nullptr);
      EXPECT_TRUE(errors.emplace_back(error.what()).ends_with("sabotage")) << error.what();
    }
    EXPECT_EQ(Saboteur::allocation_count, 0);
    EXPECT_EQ(open_file_count(), file_count);
  }
  return errors;
}

class HostFaults : public testing::Test {
 protected:
  static constexpr std::array serving_mishaps{
      Mishap::opening,   Mishap::allocating, Mishap::staging, Mishap::uploading, Mishap::making_a_stream,
      Mishap::preparing, Mishap::launching,  Mishap::sending, Mishap::receiving, Mishap::delivering};

  SharedModel model_ = graph::random_model(1, {.layers = 3});
  Tensors data_ = graph::random_batch(1, 10);
};

TEST_F(HostFaults, EndEveryRequestAndLeakNothing) {
  for (const Mishap mishap : serving_mishaps) {
    sweep(mishap, 4, [&] {
      Server server{model_, {.devices = devices_named("cpu,cpu"), .micro_batches = 3}};
      std::future<Tensors> first = submit(server, data_);
      submit(server, data_).get();
      first.get();
    });
  }
}

TEST_F(HostFaults, EndTrainingAndLeakNothing) {
  const auto job = [&] { train(model_, data_, short_config("cpu,cpu")); };
  for (const Mishap mishap : serving_mishaps) sweep(mishap, 4, job);
  sweep(Mishap::downloading, 4, job);
}

TEST_F(HostFaults, AreToldWithTheirStageDeviceAndActionOfEveryKind) {
  TrainingConfig config = short_config("cpu,cpu");
  config.training.steps = 1;
  config.choices.micro_batches = 2;
  config.choices.cuts = {model_->nodes[model_->nodes.size() / 2].name};
  std::set<std::string> kinds;
  for (const char* schedule : {"1f1b", "zb-h1"}) {
    config.choices.schedule = schedule;
    for (const std::string& error : sweep(Mishap::launching, 60, [&] { train(model_, data_, config); })) {
      constexpr std::string_view lead = ", action ";
      EXPECT_TRUE(error.starts_with("stage 0 on cpu 0") || error.starts_with("stage 1 on cpu 1")) << error;
      kinds.insert(error.substr(error.find(lead) + lead.size() + 1, 1));
    }
  }
  EXPECT_EQ(kinds, (std::set<std::string>{"F", "I", "W", "B", " "}));  // The last is of "0 update".
}

/// Loses a device at seeded chances for each mishap. `job` checks its results, and says whether it has
/// recovered.
void expect_recovery(std::span<const Mishap> mishaps, const std::function<bool()>& job) {
  std::mt19937_64 random{mishaps.size()};
  for (const Mishap mishap : mishaps) {
    const int chance_count = [&] {
      const Saboteur idle{mishap, 0};
      EXPECT_FALSE(job());
      return idle.chance_count.load();
    }();
    for (std::uint64_t moment = 0; moment < seed_count(mishap == Mishap::launching ? 24 : 5); ++moment) {
      const int nth = 1 + static_cast<int>(random() % chance_count);
      SCOPED_TRACE(fmt::format("chance {} of {} for mishap {}", nth, chance_count, static_cast<int>(mishap)));
      const Saboteur saboteur{mishap, nth, true};
      try {
        EXPECT_TRUE(job());
      } catch (const DeviceLost& error) {
        EXPECT_TRUE(std::string_view{error.what()}.starts_with("caller"))
            << error.what();  // Which is no device.
      }
      EXPECT_EQ(Saboteur::allocation_count, 0);
    }
  }
}

constexpr std::array device_mishaps{Mishap::allocating, Mishap::uploading,  Mishap::preparing,
                                    Mishap::launching,  Mishap::sending,    Mishap::receiving,
                                    Mishap::delivering, Mishap::downloading};

TEST_F(HostFaults, ALostDeviceCostsNoRequest) {
  Server alone{model_, {.devices = devices_named("cpu"), .micro_batches = 3}};
  const Tensors expected = submit(alone, data_).get();
  const std::vector<std::string> cuts{model_->nodes[2].name};
  for (const int replicas : {1, 2}) {
    expect_recovery(std::span{device_mishaps}.first(7), [&] {
      Server server{model_,
                    {.devices = devices_named("cpu,cpu,cpu,cpu"),
                     .micro_batches = 3,
                     .cuts = cuts,
                     .replicas = replicas}};
      std::array outputs{submit(server, data_), submit(server, data_), submit(server, data_)};
      for (std::future<Tensors>& output : outputs) EXPECT_EQ(difference(output.get(), expected), 0);
      server.drain();
      return server.statistics().rebalances.size() == 1;
    });
  }
}

TEST_F(HostFaults, ALostDeviceCostsTrainingNoBit) {
  TrainingConfig config = short_config("cpu,cpu,cpu");
  config.training.steps = 5;
  config.training.shuffle = true;
  config.training.checkpoints.every = 2;
  config.choices.schedule = "zb-h1";
  const Tensors expected = train(model_, data_, config);
  for (const int replicas : {1, 3}) {
    config.choices.replicas = replicas;
    expect_recovery(device_mishaps, [&] {
      const TemporaryFolder folder;
      config.training.checkpoints.folder = folder / "kept";
      PlannedJob planned{model_, data_, config};
      planned.loop.run();
      EXPECT_LE(difference(results_of(planned.job), expected), replicas == 1 ? 0 : 1e-6);
      return planned.job.plan().fit.plan.devices.size() == 2;
    });
  }
}

TEST_F(HostFaults, ALostDeviceEndsAJobThatTheOthersCannotHold) {
  TrainingConfig config = short_config("cpu,cpu");
  const std::vector<DeviceMemory> needs = PlannedJob(model_, data_, config).job.plan().fit.needs();
  for (const int rank : {0, 1}) config.choices.devices[rank].capacity = needs[rank].needed;
  const Saboteur saboteur{Mishap::launching, 50, true};
  EXPECT_THROW(train(model_, data_, config), DeviceLost);
}

}  // namespace
}  // namespace troupe::pipeline
