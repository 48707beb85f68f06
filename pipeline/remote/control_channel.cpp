#include "pipeline/remote/control_channel.h"

namespace troupe::pipeline {

ControlChannel::ControlChannel(std::shared_ptr<links::ProgressThread> progress_thread) {
  if (progress_thread->is_abandoned())
    lose_device(
        "{}", progress_thread->silence().value_or("a rank has stopped answering, so no pipeline can start"));
  exchange_ = std::make_shared<links::Exchange>(std::move(progress_thread));
  for (int rank = 0; rank < topology().count(); ++rank) {
    if ((rank == 0) != (topology().rank == 0)) correspondents_.push_back(rank);
  }
  for (const int rank : correspondents_) listen(rank);
}

void ControlChannel::close() {
  std::unique_lock lock{mutex_};
  if (std::exchange(is_closing_, true)) return;
  post_all(control::Note::leave);
  exchange_->close();
  exchange_->progress_thread().close(channel(0).tag);
  changed_.wait(lock, [&] { return leave_count_ == correspondents_.size(); });
}

void ControlChannel::post(int rank, control::Message message) const {
  message.sent_at = std::chrono::steady_clock::now();
  const auto text = std::make_shared<const std::string>(encode(message));
  exchange_->progress_thread().send(channel(rank), std::as_bytes(std::span{*text}),
                                    [text](bool /*delivered*/) {});
}

void ControlChannel::post_all(const control::Body& body) const {
  for (const int rank : correspondents_) post(rank, {body});
}

void ControlChannel::listen(int rank) {
  const auto text = std::make_shared<std::string>();
  exchange_->progress_thread().receive(
      channel(rank),
      [text](std::size_t size) { return text->resize(size), reinterpret_cast<std::byte*>(text->data()); },
      [this, rank, text](bool delivered) { deliver({rank, control::decode(delivered ? *text : "")}); });
}

/// It runs on the progress thread, so a failure gets through while the reader waits for a transfer.
void ControlChannel::deliver(Received received) {
  const int sender = received.sender;
  const bool is_last = received.message.is(control::Note::leave);
  if (const auto* failure = std::get_if<control::Failure>(&received.message.body)) {
    fail(sender == 0 ? failure->error() : with_context(failure->error(), fmt::format("rank {}", sender)));
  } else if (is_last) {
    fail(std::make_exception_ptr(DeviceLost{
        exchange_->progress_thread().silence().value_or(fmt::format("rank {} has left the job", sender))}));
  }
  if (!is_last) listen(sender);
  const std::lock_guard lock{mutex_};
  inbox_.push_back(std::move(received));
  leave_count_ += is_last ? 1 : 0;
  changed_.notify_all();
}

std::optional<ControlChannel::Received> ControlChannel::take(const std::stop_token& stop,
                                                             std::chrono::milliseconds patience) {
  std::unique_lock lock{mutex_};
  if (!changed_.wait_for(lock, stop, patience, [&] { return !inbox_.empty(); })) return std::nullopt;
  Received received = std::move(inbox_.front());
  inbox_.pop_front();
  return received;
}

void ControlChannel::fail(const std::exception_ptr& error) {
  const std::lock_guard lock{mutex_};
  if (failure_ || is_closing_) return;
  failure_ = error;
  if (supervisor_) supervisor_(error);
  post_all(control::Failure::of(error));
  exchange_->close();
}

void ControlChannel::throw_if_failed() const {
  const std::lock_guard lock{mutex_};
  if (failure_) std::rethrow_exception(failure_);
}

void ControlChannel::set_supervisor(actors::Supervisor supervisor) {
  const std::lock_guard lock{mutex_};
  supervisor_ = std::move(supervisor);
  if (supervisor_ && failure_) supervisor_(failure_);
}

}  // namespace troupe::pipeline
