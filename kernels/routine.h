#pragma once

#include <memory>
#include <vector>

#include "kernels/kernel.h"

namespace troupe::kernels {

/// Where a routine runs.
struct LaunchTarget {
  Device device;
  void* stream = nullptr;  ///< The cudaStream_t, on a GPU.
};

/// Code of the user's, for given input types. Its inputs are dense, and its results lie one after another in
/// a single output of bytes, so that it is planned like any kernel.
class Routine : Immovable {
 public:
  virtual ~Routine() = default;

  /// Readies the owner on a device, which it leaves when the last copy of the result is dropped.
  virtual std::shared_ptr<void> settle(const LaunchTarget& target) const = 0;

  /// Throws StageError if the user's code throws.
  virtual void launch(const LaunchTarget& target, const Arguments& arguments) const = 0;

  /// Takes this one's inputs, its results and their gradients, and has a result for each of these inputs: its
  /// gradient, or an empty tensor. Throws Refusal if the user gave no backward.
  virtual std::shared_ptr<const Routine> backward() const = 0;

  /// Where a result starts in the output. One past the last gives the output's size.
  std::size_t offset_of(std::size_t result) const;

  const void* owner = nullptr;  ///< Routines with the same owner settle on a device once.
  std::vector<TensorType> results;
  Bytes workspace;
  double operations = 0;
  bool keeps_rows_apart = false;
  bool repeatable = false;
  bool capturable = false;  ///< What it enqueues on a GPU may be recorded once, and replayed.
};

/// Adds calls of routines to what a library can prepare.
std::unique_ptr<Library> with_routines(std::unique_ptr<Library> library, const LaunchTarget& target);

}  // namespace troupe::kernels
