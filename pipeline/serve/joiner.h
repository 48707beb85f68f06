#pragma once

#include <deque>

#include "pipeline/serve/serial_queue.h"
#include "pipeline/serve/server.h"

namespace troupe::pipeline {

/// Joins small requests into one micro-batch. It keeps just enough under way to fill the stages; those beyond
/// would wait anyway, and here they can find company. Any thread may call it.
class Joiner : Immovable {
 public:
  /// It works on `dispatcher`, and compiles on `compiler`. Both are flushed before it goes.
  Joiner(Server& server, SerialQueue& dispatcher, SerialQueue& compiler)
      : server_(server), dispatcher_(dispatcher), compiler_(compiler) {}

  static bool takes(const Request& request, const Executable& executable);

  /// The inputs are suited to the model. Every outcome goes to the request's `done`.
  void submit(Request request, const Executable& executable);

 private:
  struct Waiting {
    Request request;
    Batch batch;
    std::int64_t joined_rows_max = 0;
    std::string kind;  ///< All that those who join must have in common.
  };

  using Company = std::vector<Waiting>;

  void dispatch();
  Company take_company();
  bool send_joined(Company& company);
  void compile_later(std::string key, io::StoredTensors inputs);
  void send_alone(Request request);
  void put_back(std::span<Waiting> requests);
  void finished();

  Server& server_;
  SerialQueue& dispatcher_;
  SerialQueue& compiler_;

  std::mutex mutex_;
  std::deque<Waiting> waiting_;
  int under_way_ = 0;
  int under_way_max_ = 1;
  std::set<std::string> unavailable_;  ///< The joined shapes that are being compiled, or cannot be.
};

}  // namespace troupe::pipeline
