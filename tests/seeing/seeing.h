#pragma once

#include "cli/command.h"
#include "models/tiny_models.h"

#ifdef TROUPE_CUDA_DOUBLE
#include "cuda_double/control.h"
#endif

namespace troupe::cli {

/// The folder also holds mlp.onnx, and mlp.npz with eight rows for it.
class Seeing : public Command {
 protected:
  Seeing() {
    test::tiny_mlp().save("mlp.onnx");
    save_tensors("mlp.npz",
                 {{"x", test::random_floats({8, 8}, 1)}, {"labels", test::random_floats({8, 4}, 2)}});
  }

  static constexpr const char* train_mlp = "train mlp.onnx --data mlp.npz --micro-batches 4 --threads 1";

#ifdef TROUPE_CUDA_DOUBLE
  static constexpr std::array layouts{"cpu,cpu", "cuda:0,cuda:1", "cuda:0,cpu"};
  cuda_double::Gpus gpus;
#else
  static constexpr std::array layouts{"cpu,cpu"};
#endif
};

}  // namespace troupe::cli
