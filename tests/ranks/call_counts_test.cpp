#ifdef TROUPE_CUDA_DOUBLE

#include "cuda_double/control.h"
#include "pipeline/layouts.h"
#include "ranks/threaded_ranks.h"

namespace troupe::pipeline {
namespace {

TEST(AcrossRanks, TheRemoteWorkersLearnsWhoTookAFollowersCalls) {
  const SharedModel model = graph::random_model(1);
  // The first stage is empty, so all the calls are the follower's.
  const PipelineOptions options{.devices = devices_named("cpu,cuda:0"), .cuts = {model->nodes.front().name}};
  int product_count = 0;
  for (const bool libraries_decline : {false, true}) {
    const cuda_double::Gpus gpus{{.libraries_decline = libraries_decline}};
    leading(2, serving_follower(model, options), [&](const std::shared_ptr<Peers>& peers) {
      Server server{model, options, actors::threads(), {}, peers};
      submit(server, graph::random_batch(1, 4)).get();
      kernels::CallCounts counts;
      for (const StageReport& stage : server.drain()) counts += stage.calls;
      const auto [vendor, plain] = counts.by_kind.front();
      if (!libraries_decline) product_count = static_cast<int>(vendor);
      EXPECT_GT(product_count, 0);
      EXPECT_LE(vendor, gpus.count(cuda_double::Call::matmul));
      EXPECT_EQ(plain, libraries_decline ? product_count : 0);
    });
  }
}

}  // namespace
}  // namespace troupe::pipeline

#endif
