#pragma once

#include "pipeline/serve/joiner.h"

namespace troupe::pipeline {

/// Takes requests to a server so that none holds up another: it compiles new shapes on a thread of its own,
/// joins small requests, and sends those with computed sizes round again. Any thread may call it.
class FrontEnd : Immovable {
 public:
  FrontEnd(Server& server, const graph::Model& model) : server_(server), model_(model) {}

  /// Closes the server, which cancels what is unfinished.
  ~FrontEnd();

  /// Waits only for the first plan, and for a new shape that no request may pass. Every outcome goes to the
  /// request's `done`.
  void submit(Request request);

 private:
  void compile_and_route(Request request);
  void route(Request request, const Executable& executable);

  Server& server_;
  const graph::Model& model_;
  SerialQueue compiler_{"compiler"};
  SerialQueue dispatcher_{"dispatcher"};
  Joiner joiner_{server_, dispatcher_, compiler_};
};

}  // namespace troupe::pipeline
