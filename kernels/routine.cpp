#include "kernels/routine.h"

#include <map>

namespace troupe::kernels {
namespace {

class RoutineKernel final : public Kernel {
 public:
  RoutineKernel(std::shared_ptr<const Routine> routine, const LaunchTarget& target)
      : routine_(std::move(routine)), target_(target) {}

  void launch(const Arguments& arguments) const override { routine_->launch(target_, arguments); }

 private:
  std::shared_ptr<const Routine> routine_;
  LaunchTarget target_;
};

class RoutineLibrary final : public Library {
 public:
  RoutineLibrary(std::unique_ptr<Library> primitives, const LaunchTarget& target)
      : primitives_(std::move(primitives)), target_(target) {}

  std::unique_ptr<Kernel> prepare(const Call& call) override {
    if (!call.routine) return primitives_->prepare(call);
    std::shared_ptr<void>& resident = residents_[call.routine->owner];
    if (!resident) resident = call.routine->settle(target_);
    return std::make_unique<RoutineKernel>(call.routine, target_);
  }

 private:
  std::unique_ptr<Library> primitives_;
  LaunchTarget target_;
  std::map<const void*, std::shared_ptr<void>> residents_;
};

}  // namespace

std::size_t Routine::offset_of(std::size_t result) const {
  Bytes offset;
  for (const TensorType& earlier : std::span{results}.first(result)) {
    offset = memory::aligned(offset) + earlier.bytes();
  }
  return (result < results.size() ? memory::aligned(offset) : offset).count();
}

std::unique_ptr<Library> with_routines(std::unique_ptr<Library> library, const LaunchTarget& target) {
  return std::make_unique<RoutineLibrary>(std::move(library), target);
}

}  // namespace troupe::kernels
