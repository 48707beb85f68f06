#include "pipeline/compile/layout/step_estimate.h"

namespace troupe::pipeline {
namespace {

class StepSimulator {
 public:
  StepSimulator(const GlobalOrder& global_order, const Plan& plan)
      : global_order_(global_order), plan_(plan), clocks_(plan.devices.size()) {
    for (const Part& part : global_order.parts) written_.emplace_back(part.program->blocks.size());
  }

  /// One more step, timed from the end of the one before on each device.
  StepEstimate step() {
    const std::vector<Clocks> before = clocks_;
    for (const auto& [part, item] : global_order_.entries) {
      const Program& program = *global_order_.parts[part].program;
      if (item.kind == Item::Kind::task) {
        run(program.tasks[item.index], written_[part]);
      } else {
        carry(program, program.transfers[item.index], written_[part]);
      }
    }
    StepEstimate result;
    for (std::size_t rank = 0; rank < clocks_.size(); ++rank) {
      result.seconds = std::max(result.seconds, clocks_[rank].computing - before[rank].computing);
      result.busy_seconds.push_back(clocks_[rank].busy - before[rank].busy);
    }
    return result;
  }

 private:
  struct Clocks {
    double computing = 0;
    double transferring = 0;
    double busy = 0;
  };

  void run(const Task& task, std::vector<double>& written) {
    Clocks& clocks = clocks_[plan_.rank_of(task.stage)];
    for (const int block : task.blocks_read) clocks.computing = std::max(clocks.computing, written[block]);
    const Speed speed = plan_.speed_of(task.stage);
    const double seconds =
        speed.seconds(task.cost) * (task.pass ? 1 : plan_.update_factor) + speed.launch_seconds;
    clocks.computing += seconds;
    clocks.busy += seconds;
    for (const int block : task.blocks_written) written[block] = clocks.computing;
  }

  /// The caller keeps ahead of the devices, so only transfers between stages hold anything up.
  void carry(const Program& program, const Transfer& transfer, std::vector<double>& written) {
    if (transfer.from == caller || transfer.to == caller) return;
    Clocks& from = clocks_[plan_.rank_of(transfer.from)];
    Clocks& to = clocks_[plan_.rank_of(transfer.to)];
    const auto time_of = [&](const Location& location, Clocks& holder) -> double& {
      return location.space == Location::Space::block ? written[location.index] : holder.computing;
    };
    double time = swap_start_.value_or(std::max(from.transferring, to.transferring));
    for (const Transfer::Piece& piece : transfer.pieces)
      time = std::max({time, time_of(piece.source, from), time_of(piece.destination, to)});
    swap_start_ = transfer.starts_swap ? std::optional{time} : std::nullopt;
    time += plan_.speed_of(transfer.from).transfer_seconds(transfer.size());
    from.transferring = to.transferring = time = std::max(time, from.transferring);
    if (transfer.starts_swap) return;
    for (const Transfer::Piece& piece : transfer.pieces) {
      time_of(piece.destination, to) = time;
      if (program.holds_up_passes(piece.source)) from.computing = time;
    }
  }

  const GlobalOrder& global_order_;
  const Plan& plan_;
  std::vector<Clocks> clocks_;                ///< By device.
  std::vector<std::vector<double>> written_;  ///< By part and block: when its contents are there.
  std::optional<double> swap_start_;          ///< Of the last transfer, if the next goes at the same time.
};

}  // namespace

StepEstimate step_estimate(const GlobalOrder& global_order, const Plan& plan) {
  StepSimulator simulator{global_order, plan};
  simulator.step();
  return simulator.step();
}

}  // namespace troupe::pipeline
