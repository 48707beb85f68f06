#pragma once

#include "links/courier.h"
#include "pipeline/ranks/role.h"
#include "pipeline/run/peers.h"

namespace troupe::pipeline {

class Census;
class Leader;
class Mail;

/// What all ranks must have alike, such as "--lr", with this rank's value.
using Terms = std::map<std::string, std::string>;

/// The model's nodes, inputs and weights. Only the first bytes of each weight are read. `files` stands for
/// what else its files say.
Terms terms_of(const graph::Model& model, const std::string& files);

/// The ranks that run one pipeline. Rank 0 does all that a single process would, and the others follow it.
/// Every rank makes one, and in the same order if there are several.
class Company : Immovable {
 public:
  explicit Company(std::shared_ptr<links::Courier> courier);

  /// On rank 0, it ends the others' `follow`.
  ~Company();

  bool leads() const;

  /// Waits for all ranks, at least once before the rest. Throws the same Refusal on each if their terms or
  /// versions differ.
  void agree(Terms terms);

  /// All ranks call it straight after an `agree`, and each gets what rank 0 gave.
  Terms share(Terms terms);

  // For rank 0.

  std::vector<Device> default_devices() const;

  /// Called once, after all agreeing. The timeout is the pipeline's.
  std::shared_ptr<Peers> peers(std::chrono::duration<double> timeout);

  /// Whether some rank's `should_stop` has said so.
  bool is_asked_to_stop() const;

  // For the others.

  /// Returns when rank 0 has done. If the pipeline fails, only rank 0 says why.
  void follow(Role role, const std::function<bool()>& should_stop = {});

  /// Leaves it to rank 0 to report why this one cannot follow.
  void give_up(const std::exception_ptr& error);

 private:
  std::shared_ptr<Mail> mail_;
  std::unique_ptr<Census> census_;
  std::shared_ptr<Leader> leader_;
};

}  // namespace troupe::pipeline
