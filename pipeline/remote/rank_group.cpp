#include "pipeline/remote/rank_group.h"

#include "base/text.h"
#include "io/checksum.h"
#include "pipeline/remote/follower.h"
#include "pipeline/remote/remote_workers.h"

namespace troupe::pipeline {
namespace {

constexpr const char* version_setting = "the version of troupe";
constexpr std::chrono::duration<double> patience_min = std::chrono::seconds{3};

void require_agreement(int rank, SharedSettings theirs, SharedSettings ours) {
  std::vector<std::string> names{version_setting};  // First, since it explains any other difference.
  for (const SharedSettings* settings : {&ours, &theirs}) {
    for (const auto& [name, value] : *settings) names.push_back(name);
  }
  const auto shown = [](const std::string& value) { return value.empty() ? "none" : quote(value); };
  for (const std::string& name : names) {
    if (theirs[name] == ours[name]) continue;
    refuse(
        "the ranks disagree on {}: rank {} has {}, and rank 0 has {}; start all with the same troupe, model "
        "and settings",
        printable(name), rank, shown(theirs[name]), shown(ours[name]));
  }
}

/// Gives the next message, unless the pipeline has failed.
ControlChannel::Received await_message(ControlChannel& channel) {
  std::optional<ControlChannel::Received> received;
  while (!received) {
    channel.throw_if_failed();
    received = channel.take();
  }
  if (std::holds_alternative<control::Failure>(received->message.body) ||
      received->message.is(control::Note::leave))
    channel.throw_if_failed();
  return *std::move(received);
}

}  // namespace

SharedSettings fingerprint_of(const graph::Model& model, const std::string& files) {
  constexpr std::size_t sample_size = 256;
  std::string nodes = files;
  for (const graph::ModelInput& input : model.inputs) nodes += input.name + to_string(input.element);
  for (const graph::ModelNode& node : model.nodes) nodes += node.name + node.operator_type;
  model.check_weights();
  std::string weights;
  for (const graph::ModelParameter& parameter : model.parameters) {
    std::string sample(std::min(sample_size, parameter.type.bytes().count()), '\0');
    parameter.read(0, std::as_writable_bytes(std::span{sample}));
    weights += parameter.name + to_string(parameter.type) + sample;
  }
  const auto summary = [](const std::string& count, const std::string& text) {
    return fmt::format("{} with the checksum {:08x}", count, io::checksum_of(text));
  };
  return {{"the model's nodes", summary(counted(model.nodes.size(), "node"), nodes)},
          {"the model's weights", summary(counted(model.parameters.size(), "tensor"), weights)}};
}

RankGroup::RankGroup(std::shared_ptr<links::ProgressThread> progress_thread)
    : progress_thread_(std::move(progress_thread)),
      channel_(std::make_shared<ControlChannel>(progress_thread_)) {}

RankGroup::~RankGroup() { channel_->close(); }

void RankGroup::set_timeout(std::chrono::duration<double> timeout) {
  // Heartbeats do not wait for work. The other half of the timeout is the launcher's, to end the ranks in.
  progress_thread_->limit_silence(std::max(timeout / 2, patience_min));
}

bool RankGroup::leads() const { return channel_->topology().rank == 0; }

void RankGroup::agree(SharedSettings settings) {
  ControlChannel& channel = *channel_;
  settings[version_setting] = TROUPE_VERSION;
  control::Hello hello = describe_process();
  hello.settings = settings;
  if (!leads()) {
    channel.post(0, {hello});
    await_message(channel);
    return;
  }
  std::vector<control::Hello> hellos(channel.topology().count(), hello);
  for (std::size_t count = 0; count < channel.correspondents().size(); ++count) {
    const ControlChannel::Received received = await_message(channel);
    hellos[received.sender] = std::get<control::Hello>(received.message.body);
  }
  try {
    for (const int rank : channel.correspondents()) require_agreement(rank, hellos[rank].settings, settings);
  } catch (const Refusal&) {
    channel.fail(std::current_exception());
    throw;
  }
  channel.post_all(control::Note::welcome);
  inventory_ = std::make_unique<RankInventory>(channel.topology(), std::move(hellos));
}

SharedSettings RankGroup::share(SharedSettings settings) {
  if (!leads()) return std::get<control::Hello>(await_message(*channel_).message.body).settings;
  channel_->post_all(control::Hello{settings});
  return settings;
}

std::vector<Device> RankGroup::default_devices() const { return inventory_->default_devices(); }

std::shared_ptr<Peers> RankGroup::peers(std::chrono::duration<double> timeout) {
  channel_->exchange()->set_patience(
      std::max(timeout, patience_min),
      [channel = channel_.get()](const std::exception_ptr& error) { channel->fail(error); });
  return remote_ = std::make_shared<RemoteWorkers>(channel_, *inventory_);
}

bool RankGroup::is_asked_to_stop() const { return remote_ && remote_->is_asked_to_stop(); }

void RankGroup::follow(FollowerSetup setup, const std::function<bool()>& should_stop) try {
  follow_rank_zero(*channel_, std::move(setup), should_stop);
  if (progress_thread_->silence()) channel_->throw_if_failed();
} catch (...) {
  give_up(std::current_exception());
}

void RankGroup::give_up(const std::exception_ptr& error) {
  channel_->fail(error);
  if (const std::optional<std::string> silence = progress_thread_->silence()) lose_device("{}", *silence);
}

}  // namespace troupe::pipeline
