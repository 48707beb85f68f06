#pragma once

#include "pipeline/train/training_job.h"
#include "pipeline/train/trimming.h"
#include "troupe/trainer.h"

namespace troupe::pipeline {

/// Takes a job through a data set: its batches and epochs, the evaluations, and the result.
class TrainingLoop : Immovable {
 public:
  /// Defines and plans the job, and loads no device. Throws Refusal for what cannot be done. Of the options
  /// it takes the files to save to, and the functions but for `planned`.
  TrainingLoop(TrainingJob& job, const io::StoredTensors& data, const io::StoredTensors* evaluation = nullptr,
               FitOptions options = {});

  ~TrainingLoop() {
    if (batches_) job_.forget_steps();
  }

  std::int64_t step_count() const { return step_count_; }

  /// Runs the remaining steps, and returns false if it was asked to stop. However it ends, it first keeps
  /// what it has learnt, unless a step itself has failed.
  bool run();

 private:
  enum class Ending : std::uint8_t { finished, stopped, bad_data };

  const Examples& examples() const { return job_.problem().examples; }
  std::int64_t batch_size() const { return job_.problem().choices.batch_size; }
  std::int64_t count_steps() const;

  Ending take_steps();
  Examples batch_at(std::int64_t position);
  std::future<Examples> read_ahead(std::int64_t position);
  void finish_steps(std::size_t left, bool tells = true);
  void evaluate();
  void write_checkpoint(Ending ending);
  void keep_work(Ending ending);
  void keep_work_after_error(Ending ending);

  TrainingJob& job_;
  FitOptions options_;
  std::optional<Batches> batches_;
  std::optional<Trimmer> trimmer_;
  std::int64_t data_position_ = 0;  ///< In `Batches`, after the steps that are done.
  std::int64_t step_count_ = 0;
};

}  // namespace troupe::pipeline
