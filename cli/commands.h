#pragma once

#include "troupe/troupe.h"

namespace troupe::cli {

enum class Status { done = 0, failed = 1, refused = 2, stopped = 75 };

/// What the command line says, for whichever command it names.
struct Arguments {
  std::filesystem::path model;
  OnnxOptions onnx;
  PipelineOptions pipeline;
  TrainingOptions training;
  GeneratorOptions generator;
  GenerationOptions generation;
  Dataset data;
  SimulationOptions simulation;

  bool trains = false;
  bool generates = false;
  std::filesystem::path output;
  std::vector<std::string> evaluation_files;
  std::filesystem::path save;
  std::filesystem::path save_adapter;
  bool no_save = false;
  bool quiet = false;
  bool checks_devices = false;
  bool prints_json = false;
  std::int64_t demo_steps = 200;
};

Status run_command(const Arguments& arguments);
Status generate_command(const Arguments& arguments);
Status train_command(const Arguments& arguments);
Status plan_command(const Arguments& arguments);
Status profile_command(const Arguments& arguments);
Status inspect_command(const Arguments& arguments);
Status devices_command(const Arguments& arguments);
Status schedule_command(const Arguments& arguments);

/// Trains a small GPT on the text of troupe's license, and has it complete a prompt.
Status demo_command(const Arguments& arguments);

/// `run`, `generate` or `train` on a rank other than 0, which leaves all reporting to that one.
void follow_command(const Arguments& arguments);

}  // namespace troupe::cli
