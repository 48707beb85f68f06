#include "pipeline/ranks/company.h"

#include "base/text.h"
#include "io/checksum.h"
#include "pipeline/ranks/follower.h"
#include "pipeline/ranks/leader.h"

namespace troupe::pipeline {
namespace {

constexpr const char* version_term = "the version of troupe";

Terms terms_in(const letters::Hello& hello) {
  Terms terms;
  for (int index = 0; index + 1 < hello.terms_size(); index += 2)
    terms[hello.terms(index)] = hello.terms(index + 1);
  return terms;
}

void add_terms(const Terms& terms, letters::Hello& hello) {
  for (const auto& [name, value] : terms) {
    hello.add_terms(name);
    hello.add_terms(value);
  }
}

void require_agreement(int rank, Terms theirs, Terms ours) {
  std::vector<std::string> names{version_term};  // First, since it explains any other difference.
  for (const Terms* terms : {&ours, &theirs}) {
    for (const auto& [name, value] : *terms) names.push_back(name);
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

/// Gives the next letter, unless the pipeline has failed.
Mail::Received await_letter(Mail& mail) {
  std::optional<Mail::Received> received;
  while (!received) {
    mail.throw_if_failed();
    received = mail.take();
  }
  if (received->letter.has_failure() || is_farewell(received->letter)) mail.throw_if_failed();
  return *std::move(received);
}

}  // namespace

Terms terms_of(const graph::Model& model, const std::string& files) {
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

Company::Company(std::shared_ptr<links::Courier> courier)
    : mail_(std::make_shared<Mail>(std::move(courier))) {}

Company::~Company() { mail_->close(); }

bool Company::leads() const { return mail_->roster().rank == 0; }

void Company::agree(Terms terms) {
  Mail& mail = *mail_;
  terms[version_term] = TROUPE_VERSION;
  letters::Letter letter;
  letters::Hello& hello = *letter.mutable_hello() = describe_process();
  add_terms(terms, hello);
  if (!leads()) {
    mail.post(0, std::move(letter));
    await_letter(mail);
    return;
  }
  std::vector<letters::Hello> hellos(mail.roster().count(), hello);
  for (std::size_t count = 0; count < mail.correspondents().size(); ++count) {
    const Mail::Received received = await_letter(mail);
    hellos[received.sender] = received.letter.hello();
  }
  try {
    for (const int rank : mail.correspondents()) require_agreement(rank, terms_in(hellos[rank]), terms);
  } catch (const Refusal&) {
    mail.fail(std::current_exception());
    throw;
  }
  for (const int rank : mail.correspondents()) mail.post(rank, letter_with(letters::WELCOME));
  census_ = std::make_unique<Census>(mail.roster(), std::move(hellos));
}

Terms Company::share(Terms terms) {
  if (!leads()) return terms_in(await_letter(*mail_).letter.hello());
  letters::Letter letter;
  add_terms(terms, *letter.mutable_hello());
  for (const int rank : mail_->correspondents()) mail_->post(rank, letter);
  return terms;
}

std::vector<Device> Company::default_devices() const { return census_->default_devices(); }

std::shared_ptr<Peers> Company::peers(std::chrono::duration<double> timeout) {
  constexpr std::chrono::duration<double> patience_min = std::chrono::seconds{3};
  mail_->exchange()->set_patience(
      std::max(timeout, patience_min),
      [mail = mail_.get()](const std::exception_ptr& error) { mail->fail(error); });
  return leader_ = std::make_shared<Leader>(mail_, *census_);
}

bool Company::is_asked_to_stop() const { return leader_ && leader_->is_asked_to_stop(); }

void Company::follow(Role role, const std::function<bool()>& should_stop) {
  try {
    follow_leader(*mail_, std::move(role), should_stop);
  } catch (...) {
    give_up(std::current_exception());
  }
}

void Company::give_up(const std::exception_ptr& error) { mail_->fail(error); }

}  // namespace troupe::pipeline
