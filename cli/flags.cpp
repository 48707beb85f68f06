#include "flags.h"

#include <cerrno>
#include <cmath>
#include <cstdlib>

#include "values.h"

namespace troupe::cli {
namespace {

/// CLI11's own validators let NaN through, and report a bound of 309 digits.
CLI::Validator number_from(double least, bool inclusive) {
  const std::string wanted = fmt::format("a number {} {}", inclusive ? "of at least" : "above", least);
  const auto check = [=](const std::string& text) {
    double number = 0;
    const bool suits = CLI::detail::lexical_cast(text, number) && std::isfinite(number) &&
                       (inclusive ? number >= least : number > least);
    return suits ? std::string{} : fmt::format("{} is not {}", text, wanted);
  };
  return {check, ""};
}

CLI::Validator positive() { return number_from(0, false); }
CLI::Validator not_negative() { return number_from(0, true); }

/// CLI11 takes the nearest value for one beyond 64 bits, and wraps a negative one that is to be unsigned.
void refuse_overflow(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const bool is_unsigned = option->get_type_name().starts_with("UINT");
    if (!is_unsigned && !option->get_type_name().starts_with("INT")) continue;
    option->check([=](const std::string& text) {
      errno = 0;
      if (is_unsigned) {
        std::strtoull(text.c_str(), nullptr, 0);
      } else {
        std::strtoll(text.c_str(), nullptr, 0);
      }
      return errno == ERANGE || (is_unsigned && text.starts_with('-')) ? text + " is out of range"
                                                                       : std::string{};
    });
  }
}

/// One value each time it is given, so that it cannot swallow the model's path.
void add_repeated(CLI::App& command, const std::string& name, const std::string& kind,
                  const std::function<void(const Texts&)>& take, const std::string& help) {
  command.add_option_function<Texts>(name, take, help)->type_name(kind)->allow_extra_args(false);
}

void add_repeated(CLI::App& command, const std::string& name, const std::string& kind, Texts& values,
                  const std::string& help) {
  add_repeated(command, name, kind, [&values](const Texts& given) { values = given; }, help);
}

CLI::Option* add_text(CLI::App& command, const std::string& name,
                      const std::function<void(const std::string&)>& take, const std::string& help) {
  return command.add_option_function<std::string>(name, take, help);
}

CLI::Option* add_path(CLI::App& command, const std::string& name, std::filesystem::path& path,
                      const std::string& help) {
  return add_text(command, name, [&path](const std::string& text) { path = text; }, help);
}

/// The first choice is the default.
template <class Value>
void add_choice(CLI::App& command, const std::string& name, Value& value,
                const std::vector<std::pair<std::string, Value>>& choices, const std::string& help) {
  const auto take = [&value, choices](const std::string& text) {
    value = std::ranges::find(choices, text, &std::pair<std::string, Value>::first)->second;
  };
  Texts names;
  for (const auto& choice : choices) names.push_back(choice.first);
  add_text(command, name, take, help)->check(CLI::IsMember(names))->default_str(names.front());
}

CLI::Option* add_seconds(CLI::App& command, const std::string& name, std::chrono::duration<double>& time,
                         const std::string& help) {
  const auto take = [&time](double seconds) { time = std::chrono::duration<double>{seconds}; };
  return command.add_option_function<double>(name, take, help)->default_str(fmt::format("{}", time.count()));
}

void add_device_flags(CLI::App& command, PipelineOptions& options) {
  const auto take = [&](const std::string& list) {
    options.devices = list.empty() ? std::vector<Device>{} : parse_devices(list);
  };
  CLI::Option* list =
      add_text(command, "--devices", take, "In order, with optional caps: cuda:0-3,cuda:4@12GiB,cpu@512MiB");
  add_path(command, "--devices-file", options.devices_file, "A file that holds such a list")->excludes(list);
  command.add_option("--threads", options.threads, "For each host device; by default they share the cores")
      ->check(CLI::Range(1, 4096));
}

void add_model_flags(CLI::App& command, Arguments& arguments) {
  PipelineOptions& options = arguments.pipeline;
  add_path(command, "model", arguments.model, "An ONNX file")->required();
  add_device_flags(command, options);
  command.add_option("--micro-batches", options.micro_batches, "Parts of a batch; 1 feeds it unsplit")
      ->check(positive());
  add_text(
      command, "--precision", [&](const std::string& name) { options.precision = parse_precision(name); },
      "model, fp32, tf32, bf16 or fp16; by default the model's own types");
  add_repeated(
      command, "--set", "NAME=VALUE",
      [&](const Texts& texts) { arguments.data.scalars = parse_scalars(texts); },
      "The value of a scalar input");
  add_repeated(command, "--whole", "NAME", options.whole, "An input that has no batch axis");
  add_repeated(command, "--outputs", "NAME", options.outputs,
               "An output or inner tensor to compute; the rest is pruned");
  add_path(command, "--adapter", arguments.onnx.adapter, "A folder of PEFT's, with low-rank adapters")
      ->type_name("DIR");
  add_choice(command, "--quantize", arguments.onnx.quantize,
             {{"none", Quantization::none}, {"int8", Quantization::int8}, {"int4", Quantization::int4}},
             "Pack frozen matrices as they load");
}

void add_page_flag(CLI::App& command, std::filesystem::path& page) {
  add_path(command, "--html", page, "Write a page on where the time and the memory go")->type_name("FILE");
}

void add_report_flag(CLI::App& command, Observation& observation) {
  add_path(command, "--report", observation.report, "Write the plan and the measurements as JSON");
}

void add_observation_flags(CLI::App& command, Observation& observation) {
  using Nvtx = Observation::Nvtx;
  const auto set_capture = [&](const std::vector<std::int64_t>& ends) {
    observation.capture = {ends.front(), ends.back()};
  };
  command.option_defaults()->group("Seeing");
  add_page_flag(command, observation.html);
  add_path(command, "--trace", observation.trace, "Write a trace for Perfetto")->type_name("FILE");
  add_choice(command, "--nvtx", observation.nvtx,
             {{"stages", Nvtx::stages}, {"nodes", Nvtx::nodes}, {"off", Nvtx::off}},
             "Ranges for Nsight Systems");
  command
      .add_option_function<std::vector<std::int64_t>>("--capture", set_capture,
                                                      "Record only these steps, counted from 0")
      ->type_name("FIRST[:LAST]")
      ->delimiter(':')
      ->expected(1, 2)
      ->allow_extra_args(false);
  add_repeated(command, "--dump", "PATTERN", observation.dump,
               "Print the tensors and gradients of matching nodes");
  add_path(command, "--dump-dir", observation.dump_folder, "Save them there too, as .npy files")
      ->type_name("DIR");
  command.add_flag("--check-finite", observation.check_finite,
                   "Stop at the first node that makes a NaN of finite inputs");
}

void add_pipeline_flags(CLI::App& command, Arguments& arguments) {
  PipelineOptions& options = arguments.pipeline;
  PlanningFiles& files = options.planning;
  add_model_flags(command, arguments);
  command.add_option("--replicas", options.replicas, "Copies of the pipeline, which share out the devices")
      ->check(positive());
  add_path(command, "--plan", files.plan, "Follow a plan that --save-plan wrote");
  add_path(command, "--save-plan", files.save_plan, "Write the cuts and the schedule as JSON");
  add_path(command, "--profile", files.profile, "Plan with the times that `troupe profile` measured");
  add_path(command, "--node-stats", files.node_statistics, "Allow for ONNX Runtime's node statistics CSV");
  add_path(command, "--memory-profile", files.memory_profile,
           "Write every tensor's offset, size and lifetime");
  add_repeated(command, "--cut", "NODE", options.cuts,
               "A node, or the path of a module, that starts a stage");
  add_repeated(
      command, "--max-shape", "NAME=8x2048",
      [&](const Texts& texts) { options.max_shapes = parse_shapes("--max-shape", texts); },
      "The largest shape to plan an input for");
  add_seconds(command, "--slowdown-patience", options.slowdown_patience,
              "Seconds that a device may stay slower than planned before the cuts move; 0 for ever")
      ->check(not_negative());
  add_seconds(command, "--timeout", options.timeout, "Seconds without progress that count as a stall")
      ->check(positive());
  add_report_flag(command, options.observation);
  command.add_flag("--quiet", arguments.quiet, "Leave out the plan and the progress");
}

void add_loss_flags(CLI::App& command, TrainingOptions& training) {
  add_text(
      command, "--loss", [&](const std::string& text) { parse_loss(text, training); },
      "cross-entropy, bce, mse or output:NAME; by default from the labels' type");
  command.add_option("--labels", training.labels, "Their name in the data")->capture_default_str();
  command.add_flag_callback(
      "--shift-labels", [&] { training.shift_labels = true; }, "Score position t against label t+1");
  const auto take_as_they_are = [&] {
    training.shift_labels = false;
    training.allow_unshifted_labels = true;
  };
  command
      .add_flag_callback("--no-shift-labels", take_as_they_are, "Take labels that equal an input as they are")
      ->excludes("--shift-labels");
  command.add_option("--class-axis", training.class_axis,
                     "Of cross-entropy; by default where the graph puts them");
  command.add_option("--label-smoothing", training.label_smoothing, "Of cross-entropy")
      ->check(not_negative());
}

void add_optimizer_flags(CLI::App& command, TrainingOptions& training) {
  using Optimizer = TrainingOptions::Optimizer;
  using Decay = TrainingOptions::Decay;
  add_choice(command, "--optimizer", training.optimizer,
             {{"adamw", Optimizer::adamw},
              {"adam", Optimizer::adam},
              {"sgd", Optimizer::sgd},
              {"nesterov", Optimizer::nesterov}},
             "");
  command.add_option("--lr", training.learning_rate, "The learning rate")
      ->check(not_negative())
      ->capture_default_str();
  command.add_option("--momentum", training.momentum, "Of SGD; 0 by default")->check(not_negative());
  command.add_option("--weight-decay", training.weight_decay, "By default 0.01 for AdamW and 0 for SGD")
      ->check(not_negative());
  command.add_option("--clip-norm", training.clip_norm, "The largest global norm of the gradient")
      ->check(positive());
  command.add_option("--warmup-steps", training.warmup_steps, "Steps over which the rate rises from 0")
      ->check(not_negative());
  add_choice(command, "--lr-decay", training.learning_rate_decay,
             {{"none", Decay::none}, {"cosine", Decay::cosine}, {"linear", Decay::linear}}, "");
  add_text(
      command, "--betas", [&](const std::string& list) { training.betas = parse_betas("--betas", list); },
      "Adam's")
      ->default_str("0.9,0.999");
  command.add_option("--eps", training.epsilon, "Adam's")->check(not_negative())->capture_default_str();
  add_repeated(command, "--no-decay", "PATTERN", training.no_decay, "Give what matches no weight decay");
  const auto set_groups = [&](const Texts& texts) {
    training.groups.clear();
    std::ranges::transform(texts, std::back_inserter(training.groups), parse_group);
  };
  add_repeated(command, "--group", "PATTERN:lr=X", set_groups,
               "Give what matches its own lr, weight-decay, momentum, betas or eps");
}

void add_batch_flags(CLI::App& command, TrainingOptions& training) {
  using Recompute = TrainingOptions::Recompute;
  command.add_option("--batch-size", training.batch_size, "Rows in a step; 32 by default")->check(positive());
  CLI::Option* steps =
      command.add_option("--steps", training.steps, "In all, resumed ones included")->check(not_negative());
  const auto set_epochs = [&](double epochs) {
    training.epochs = epochs;
    training.steps.reset();  // A checkpoint's.
  };
  command.add_option_function<double>("--epochs", set_epochs)
      ->check(positive())
      ->check(CLI::Range(0.0, 1e9))
      ->excludes(steps)
      ->default_str("1");
  command.add_flag_callback(
      "--no-shuffle", [&] { training.shuffle = false; }, "Take the rows in the file's order");
  command
      .add_flag_callback(
          "--shuffle", [&] { training.shuffle = true; },
          "The default; it overrides a checkpoint's --no-shuffle")
      ->excludes("--no-shuffle");
  command.add_option("--trim", training.trim, "Cut each batch to its longest row, by this padding mask")
      ->type_name("NAME");
  command.add_option("--seed", training.seed, "Of shuffling and dropout")->capture_default_str();
  command.add_option("--schedule", training.schedule,
                     "A kind, or a CSV file; by default the planner's choice");
  command
      .add_option("--chunks", training.chunks, "Stages on each device, for interleaved and the looped kinds")
      ->check(positive());
  add_choice(command, "--recompute", training.recompute,
             {{"auto", Recompute::as_needed},
              {"none", Recompute::none},
              {"cheap", Recompute::cheap},
              {"all", Recompute::all}},
             "What the backward pass computes again to save memory");
}

void add_weight_flags(CLI::App& command, TrainingOptions& training, OnnxOptions& onnx) {
  add_repeated(command, "--trainable", "PATTERN", training.trainable, "Train only what matches");
  add_repeated(command, "--freeze", "PATTERN", training.freeze, "Do not train what matches");
  add_repeated(
      command, "--padding-row", "PATTERN=ROW|none",
      [&](const Texts& texts) { training.padding_rows = parse_padding_rows(texts); },
      "An embedding's padding_idx");
  command.add_flag_callback(
      "--no-tie", [&] { onnx.tie_copies = false; }, "Keep equal copies of a matrix apart");
  add_repeated(command, "--tie", "PATTERN", onnx.tie, "Train these as one where the file leaves it open");
  add_repeated(command, "--untie", "PATTERN", onnx.untie, "Train these apart where the file leaves it open");
}

void add_lora_flags(CLI::App& command, LoraOptions& lora) {
  command.add_option("--lora-rank", lora.rank, "Add low-rank adapters, and train only them")
      ->check(positive());
  command
      .add_option("--lora-alpha", lora.alpha, "They are scaled by this over the rank, which is its default")
      ->check(positive());
  command.add_option("--lora-dropout", lora.dropout, "On their input")->check(not_negative());
  command
      .add_option("--lora-targets", lora.targets,
                  "The modules that get them; by default all but the output projection")
      ->type_name("PATTERN")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void add_checkpoint_flags(CLI::App& command, CheckpointOptions& checkpoints) {
  CLI::Option* folder = add_path(command, "--checkpoint", checkpoints.folder, "A folder for checkpoints");
  command.add_option("--checkpoint-every", checkpoints.every, "Steps between checkpoints")
      ->check(positive())
      ->needs(folder);
  command.add_option("--checkpoint-minutes", checkpoints.minutes, "The longest time between them")
      ->check(positive())
      ->needs(folder)
      ->capture_default_str();
  command.add_option("--keep", checkpoints.keep, "Checkpoints to keep")
      ->check(positive())
      ->needs(folder)
      ->capture_default_str();
  command
      .add_flag("--keep-best", checkpoints.keep_best,
                "Keep the one with the lowest evaluation loss too, in best/")
      ->needs(folder);
  command.add_flag("--resume", checkpoints.resume, "Go on from the latest checkpoint, if there is one")
      ->needs(folder);
  command.add_flag("--new-data", checkpoints.new_data, "Resume even on other data than the checkpoint's")
      ->needs("--resume");
}

/// A trainer computes one output, which is the loss's.
void settle_training(const CLI::App& command, Arguments& arguments) {
  TrainingOptions& training = arguments.training;
  const Texts outputs = std::exchange(arguments.pipeline.outputs, {});
  if (outputs.size() > 1) reject("the loss reads one output, but --outputs names {}", outputs.size());
  if (!outputs.empty() && training.loss != TrainingOptions::Loss::output) training.output = outputs.front();
  if (!arguments.pipeline.max_shapes.empty())
    reject("--max-shape is for inference; every training batch has the data's shape");
  // Until the second parse, the optimizer of a job that resumes is not known.
  if (command.count("--momentum") > 0 && training.optimizer == TrainingOptions::Optimizer::adamw &&
      !training.checkpoints.resume)
    reject("--momentum is SGD's; give --optimizer sgd, or leave it out");
}

void add_training_flags(CLI::App& command, Arguments& arguments) {
  command.option_defaults()->group("Training");
  add_loss_flags(command, arguments.training);
  add_optimizer_flags(command, arguments.training);
  add_repeated(command, "--eval-data", "DATA", arguments.evaluation_files,
               "Scored after each epoch, and at the end");
  add_batch_flags(command, arguments.training);
  add_weight_flags(command, arguments.training, arguments.onnx);
  add_lora_flags(command, arguments.onnx.lora);
  add_path(command, "--save", arguments.save,
           "Write the trained model here, and not as NAME.trained.onnx; a .safetensors file gets the trained "
           "weights");
  add_path(command, "--save-adapter", arguments.save_adapter, "Write the adapters as PEFT's folder")
      ->type_name("DIR");
  command.add_flag("--no-save", arguments.no_save, "Write no trained model")
      ->excludes("--save")
      ->excludes("--save-adapter");
  add_checkpoint_flags(command, arguments.training.checkpoints);
  command.final_callback([&] {
    arguments.trains |= command.get_name() == "train";
    if (arguments.trains && arguments.generates) reject("a plan is for training or for generation, not both");
    if (arguments.trains) settle_training(command, arguments);
  });
}

/// Any of them makes `plan` plan generation.
void add_generator_flags(CLI::App& command, Arguments& arguments) {
  GeneratorOptions& limits = arguments.generator;
  const auto generate = [&](const std::string& /*text*/) { arguments.generates = true; };
  const auto add = [&](const std::string& name, std::int64_t& size, const std::string& help) {
    command.add_option(name, size, help)->check(positive())->each(generate);
  };
  command.option_defaults()->group("Generation");
  add("--max-context", limits.max_context, "The longest sequence, with its prompt");
  add("--max-sequences", limits.max_sequences, "How many run at once; 64 by default");
  add("--cache-tokens", limits.cache_tokens, "The most that the pages hold; by default what fits");
  add("--batch-tokens", limits.batch_tokens, "The most in one micro-batch");
  command
      .add_flag_callback(
          "--no-prefix-cache", [&] { limits.prefix_cache = false; }, "Share no pages between prompts")
      ->each(generate);
}

void add_sampling_flags(CLI::App& command, GenerationOptions& options) {
  command.add_option("--max-new-tokens", options.max_new_tokens, "For each row")
      ->check(positive())
      ->capture_default_str();
  command
      .add_option("--temperature", options.temperature,
                  "By default 0, for the likeliest token, or 1 with --top-k or --top-p")
      ->check(not_negative());
  command.add_option("--top-k", options.top_k, "Sample from so many of the likeliest")->check(not_negative());
  command.add_option("--top-p", options.top_p, "Sample from the fewest that have this probability")
      ->check(not_negative())
      ->check(CLI::Range(0.0, 1.0));
  command.add_option("--repetition-penalty", options.repetition_penalty, "On the tokens so far")
      ->check(positive());
  command.add_option("--seed", options.seed, "Of sampling")->capture_default_str();
  command.add_option("--stop-token", options.stop_tokens, "Ends a row, and is counted in it")
      ->type_name("ID")
      ->allow_extra_args(false);
  command.final_callback([&] {
    for (const char* flag : {"--micro-batches", "--max-shape", "--set", "--whole"}) {
      if (command.count(flag) > 0)
        reject("{} is not for generation, which forms its own micro-batches of tokens", flag);
    }
  });
}

void add_schedule_flags(CLI::App& command, Arguments& arguments) {
  SimulationOptions& options = arguments.simulation;
  command.add_option("kind", options.kind, "A kind, or a CSV file")->required();
  command.add_option("--ranks", options.ranks, "4 by default");
  command.add_option("--micro-batches", options.micro_batches, "By default twice the ranks");
  command.add_option("--chunks", options.chunks, "Stages on each rank");
  add_text(
      command, "--costs", [&](const std::string& list) { options.costs = parse_costs(list); }, "F,I,W,HOP")
      ->default_str("1,1,1,0");
  add_text(
      command, "--activation-limit",
      [&](const std::string& list) { options.activation_limits = parse_amounts("--activation-limit", list); },
      "In micro-batches, for all ranks or for each");
  command.add_option("--kept-for-w", options.kept_for_w, "The share of the activations that I leaves for W")
      ->capture_default_str();
  add_path(command, "--export", options.csv, "Write it as PyTorch's CSV");
  add_page_flag(command, options.html);
  command.add_flag("--json", arguments.prints_json, "Print the figures as JSON");
}

}  // namespace

void add_commands(CLI::App& app, Arguments& arguments) {
  PipelineOptions& options = arguments.pipeline;
  Texts& files = arguments.data.files;

  CLI::App& demo = *app.add_subcommand("demo", "Train a small GPT that fits no single device, and prompt it");
  demo.preparse_callback([&](std::size_t /*count*/) { options.observation.html = "troupe-demo.html"; });
  add_device_flags(demo, options);
  demo.add_option("--steps", arguments.demo_steps)->check(positive())->capture_default_str();
  add_page_flag(demo, options.observation.html);
  add_report_flag(demo, options.observation);

  CLI::App& run = *app.add_subcommand("run", "Run inference");
  add_pipeline_flags(run, arguments);
  add_repeated(run, "--input", "DATA", files, "An .npz or .safetensors file, or NAME=FILE with .npy or .pb");
  add_path(run, "--output", arguments.output, "An .npz, .safetensors or .npy file")->required();
  run.add_option("--seed", options.seed, "Of random operators")->capture_default_str();
  add_observation_flags(run, options.observation);

  CLI::App& generate = *app.add_subcommand("generate", "Continue rows of token ids with a language model");
  generate.preparse_callback([&](std::size_t /*count*/) { arguments.generates = true; });
  add_pipeline_flags(generate, arguments);
  add_repeated(generate, "--input", "DATA", files,
               "With input_ids, and attention_mask if the rows are padded");
  generate.get_option("--input")->required();
  add_path(generate, "--output", arguments.output, "An .npz or .safetensors file, for tokens and lengths")
      ->required();
  add_generator_flags(generate, arguments);
  add_sampling_flags(generate, arguments.generation);
  add_observation_flags(generate, options.observation);

  CLI::App& train = *app.add_subcommand("train", "Train a model");
  add_pipeline_flags(train, arguments);
  add_repeated(train, "--data", "DATA", files, "The inputs and the labels");
  train.get_option("--data")->required();
  add_training_flags(train, arguments);
  add_observation_flags(train, options.observation);

  CLI::App& plan =
      *app.add_subcommand("plan", "Plan without running; the devices and weights need not exist");
  add_pipeline_flags(plan, arguments);
  add_repeated(plan, "--input,--data", "DATA", files, "Inputs to plan for");
  add_repeated(
      plan, "--shape", "NAME=8x128",
      [&](const Texts& texts) { arguments.data.shapes = parse_shapes("--shape", texts); },
      "The shape of an input, or the size of a named dimension, in place of data");
  plan.add_option("--gpu", options.gpu, "Go by the published speeds and memory of this kind, such as h100");
  add_page_flag(plan, options.observation.html);
  plan.add_flag("--train", arguments.trains, "Plan training");
  add_path(plan, "--annotate", options.planning.annotate,
           "Write the model with ONNX's pipeline_stage annotations");
  plan.add_flag("--generate", arguments.generates, "Plan generation, and say how many tokens fit");
  add_generator_flags(plan, arguments);
  add_training_flags(plan, arguments);

  CLI::App& profile =
      *app.add_subcommand("profile", "Measure each node's time and memory, and the links' speed");
  add_model_flags(profile, arguments);
  add_repeated(profile, "--input,--data", "DATA", files, "Inputs to measure with");
  add_path(profile, "--save-profile", options.planning.save_profile,
           "Write the measurements as JSON, for --profile");
  add_path(profile, "--node-stats", options.planning.save_node_statistics,
           "Write ONNX Runtime's node statistics CSV");
  profile.add_flag("--quiet", arguments.quiet, "Leave out the tables");
  profile.add_flag("--train", arguments.trains, "Measure the backward pass and the optimizer too");
  add_training_flags(profile, arguments);

  CLI::App& inspect =
      *app.add_subcommand("inspect", "List a model's inputs, outputs, parameters and unsupported operators");
  add_path(inspect, "MODEL", arguments.model, "An ONNX file")->required();

  CLI::App& devices = *app.add_subcommand("devices", "List the devices and their capacities");
  add_device_flags(devices, options);
  devices.add_flag("--check", arguments.checks_devices,
                   "Compare every kernel and link on them with the host");

  for (const auto& [name, help] :
       {std::pair{"chat", "Talk to a Hugging Face model"}, {"serve", "Serve one with OpenAI's API"}}) {
    app.add_subcommand(name, help)->preparse_callback([command = name](std::size_t /*count*/) {
      reject(
          "{} is a command of the Python package, which has this program too: pip install '.[torch,serve]'",
          command);
    });
  }

  add_schedule_flags(*app.add_subcommand("schedule", "Simulate a schedule"), arguments);
  for (CLI::App* command : app.get_subcommands({})) refuse_overflow(*command);
}

}  // namespace troupe::cli
