#pragma once

#include <array>
#include <deque>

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

  /// Adds the tasks and the transfers for the moves since the last call. While the passes have buckets left,
  /// what a stage receives is added at the next call, so that it need not wait for it.
  void exchange();

 private:
  /// Small runs share one, and large ones take several.
  struct Message {
    std::vector<std::pair<Run, Run>> pieces;
    Bytes size;
  };

  struct Received {
    Message message;
    Location block;
    int bucket = 0;
  };

  /// What a stage has yet to add, oldest first.
  struct Backlog {
    std::deque<Received> messages;
    Bytes size;
  };

  /// The round, and the two stages in their order. Later stages come first, since their gradients do.
  using Meeting = std::array<int, 3>;

  Bytes message_size(int stage) const;
  Bytes backlog_limit(int stage) const;
  void send(int from, int to, const Message& message);
  void add_oldest(int stage);

  UpdateBuilder& builder_;
  Kind kind_;
  std::map<Meeting, std::array<std::vector<Message>, 2>, std::greater<>> messages_;  ///< From either stage.
  std::map<int, Backlog> backlogs_;                                                  ///< By stage.
};

}  // namespace troupe::pipeline
