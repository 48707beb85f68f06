#pragma once

#include <array>

#include "pipeline/compile/layout/update_builder.h"

namespace troupe::pipeline {

/// A reduce-scatter or an all-gather among replicas, as transfers in the global order. Pairs of replicas meet
/// in rounds, so all links work at once, and every sum has the same order whatever the cuts.
class Collective {
 public:
  enum class Kind : std::uint8_t { copy, add };

  Collective(UpdateBuilder& builder, Kind kind) : builder_(builder), kind_(kind) {}

  /// Both runs are state, and the stages are of different replicas.
  void move(int from, const Run& source, int to, const Run& destination);

  /// Adds the tasks and the transfers.
  void finish() &&;

 private:
  /// Small runs share one, and large ones take several.
  struct Message {
    std::vector<std::pair<Run, Run>> pieces;
    Bytes size;
  };

  /// The round, and the two stages in their order. Later stages come first, since their gradients do.
  using Meeting = std::array<int, 3>;

  Bytes message_size(int stage) const;
  Location send(int from, int to, const Message& message);
  void add_up(int stage, Location received, const Message& message);

  UpdateBuilder& builder_;
  Kind kind_;
  std::map<Meeting, std::array<std::vector<Message>, 2>, std::greater<>> messages_;  ///< From either stage.
};

}  // namespace troupe::pipeline
