#include "pipeline/serve/front_end.h"

namespace troupe::pipeline {

FrontEnd::~FrontEnd() {
  server_.close();
  compiler_.flush();
  // One turn takes back what was joined, one fails what waits, and one finds nothing left.
  for (int turn = 0; turn < 3; ++turn) dispatcher_.flush();
  compiler_.flush();
}

void FrontEnd::submit(Request request) {
  std::shared_ptr<const Executable> found;
  try {
    request.inputs = suit_to_model(model_, request.inputs);
    found = server_.find(request.inputs);
  } catch (...) {
    return request.done(std::current_exception());
  }
  if (found) return route(std::move(request), *found);
  if (!server_.may_reorder()) return compile_and_route(std::move(request));
  compiler_.post([this, request = std::move(request)]() mutable { compile_and_route(std::move(request)); });
}

void FrontEnd::compile_and_route(Request request) {
  std::shared_ptr<const Executable> compiled;
  try {
    compiled = server_.compile(request.inputs);
  } catch (...) {
    return request.done(std::current_exception());
  }
  route(std::move(request), *compiled);
}

void FrontEnd::route(Request request, const Executable& executable) {
  if (Joiner::takes(request, executable)) return joiner_.submit(std::move(request), executable);
  if (executable.batch_split.is_partial) {
    request = partial_round(std::move(request), [this](Request rest) {
      dispatcher_.post([this, rest = std::move(rest)]() mutable { submit(std::move(rest)); });
    });
  }
  const auto done = request.done;
  try {
    server_.submit(std::move(request));
  } catch (...) {
    done(std::current_exception());
  }
}

}  // namespace troupe::pipeline
