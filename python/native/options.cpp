#include "options.h"

#include "arrays.h"

namespace troupe::python {
namespace {

template <class T>
constexpr bool is_list = false;
template <class T>
constexpr bool is_list<std::vector<T>> = true;

/// A flag that may be repeated takes one value, or a list.
template <class T>
bool convert(nb::handle given, T& value) {
  if constexpr (is_list<T>) {
    if (typename T::value_type one; nb::try_cast(given, one)) return value = {one}, true;
  }
  return nb::try_cast(given, value);
}

std::chrono::duration<double> in_seconds(double count) { return std::chrono::duration<double>{count}; }

}  // namespace

template <class T>
bool Keywords::take(const char* name, T& value) {
  read_.insert(name);
  const nb::object given = given_.get(name, nb::none());
  if (given.is_none()) return false;
  if (!convert(given, value)) throw nb::type_error(nb::str("{} cannot be {!r}").format(name, given).c_str());
  return true;
}

template <class T, class Use>
void Keywords::take_as(const char* name, const Use& use) {
  if (T value{}; take(name, value)) use(value);
}

template <class T>
void Keywords::take_choice(const char* name, T& value, const std::map<std::string, T>& choices) {
  take_as<std::string>(name, [&](const std::string& choice) {
    if (choices.contains(choice)) return void(value = choices.at(choice));
    std::string message = std::string{name} + " cannot be \"" + choice + "\"; it is one of:";
    for (const auto& [known, meaning] : choices) message += ' ' + known;
    throw Refusal{message};
  });
}

void Keywords::finish() const {
  for (const auto [name, value] : given_) {
    if (!read_.contains(nb::cast<std::string>(name)))
      throw nb::type_error(nb::str("there is no option {!r} here").format(name).c_str());
  }
}

void Keywords::read(OnnxOptions& onnx) {
  take_as<bool>("no_tie", [&](bool apart) { onnx.tie_copies = !apart; });
  take("tie", onnx.tie);
  take("untie", onnx.untie);
  take("lora_rank", onnx.lora.rank);
  take("lora_alpha", onnx.lora.alpha);
  take("lora_targets", onnx.lora.targets);
  take("lora_dropout", onnx.lora.dropout);
  take("adapter", onnx.adapter);
  take_choice("quantize", onnx.quantize,
              {{"none", Quantization::none}, {"int8", Quantization::int8}, {"int4", Quantization::int4}});
  take_as<nb::dict>("weights", [&](const nb::dict& parts) { onnx.weights = dataset_of(parts); });
}

void Keywords::read(PipelineOptions& options) {
  take_as<nb::object>("devices", [&](nb::handle list) { options.devices = devices_of(list); });
  take("devices_file", options.devices_file);
  take("threads", options.threads);
  take("micro_batches", options.micro_batches);
  take("replicas", options.replicas);
  take("gpu", options.gpu);
  take("cut", options.cuts);
  take("max_shape", options.max_shapes);
  take("outputs", options.outputs);
  take("whole", options.whole);
  take("seed", options.seed);
  take("join_requests", options.join_requests);
  take_as<double>("timeout", [&](double count) { options.timeout = in_seconds(count); });
  take_as<double>("slowdown_patience", [&](double count) { options.slowdown_patience = in_seconds(count); });
  take_as<std::string>("precision",
                       [&](const std::string& name) { options.precision = parse_precision(name); });

  PlanningFiles& files = options.planning;
  take("plan", files.plan);
  take("profile", files.profile);
  take("node_stats", files.node_statistics);
  take("save_plan", files.save_plan);
  take("memory_profile", files.memory_profile);
  take("annotate", files.annotate);

  using Nvtx = Observation::Nvtx;
  Observation& observation = options.observation;
  take_choice("nvtx", observation.nvtx,
              {{"off", Nvtx::off}, {"stages", Nvtx::stages}, {"nodes", Nvtx::nodes}});
  take_as<std::array<std::int64_t, 2>>("capture",
                                       [&](const auto& ends) { observation.capture = {ends[0], ends[1]}; });
  take("trace", observation.trace);
  take("html", observation.html);
  take("report", observation.report);
  take("dump", observation.dump);
  take("dump_dir", observation.dump_folder);
  take("check_finite", observation.check_finite);
}

void Keywords::read(ParameterGroup& group) {
  take("params", group.patterns);
  take("lr", group.learning_rate);
  take("weight_decay", group.weight_decay);
  take("momentum", group.momentum);
  take("betas", group.betas);
  take("eps", group.epsilon);
}

void Keywords::read(TrainingOptions& training) {
  using Loss = TrainingOptions::Loss;
  using Optimizer = TrainingOptions::Optimizer;
  using Decay = TrainingOptions::Decay;
  using Recompute = TrainingOptions::Recompute;
  constexpr std::string_view own = "output:";
  if (std::string loss; take("loss", loss) && loss.starts_with(own)) {
    training.loss = Loss::output;
    training.output = loss.substr(own.size());
  } else {
    take_choice("loss", training.loss,
                {{"cross-entropy", Loss::cross_entropy},
                 {"bce", Loss::binary_cross_entropy},
                 {"mse", Loss::mean_squared_error}});
    take("outputs", training.output);
  }
  take("labels", training.labels);
  if (take("shift_labels", training.shift_labels)) training.allow_unshifted_labels = !training.shift_labels;
  take("class_axis", training.class_axis);
  take("label_smoothing", training.label_smoothing);

  take_choice("optimizer", training.optimizer,
              {{"adamw", Optimizer::adamw},
               {"adam", Optimizer::adam},
               {"sgd", Optimizer::sgd},
               {"nesterov", Optimizer::nesterov}});
  take("lr", training.learning_rate);
  take("weight_decay", training.weight_decay);
  take("momentum", training.momentum);
  take("betas", training.betas);
  take("eps", training.epsilon);
  take("clip_norm", training.clip_norm);
  take("warmup_steps", training.warmup_steps);
  take_choice("lr_decay", training.learning_rate_decay,
              {{"none", Decay::none}, {"cosine", Decay::cosine}, {"linear", Decay::linear}});
  take("no_decay", training.no_decay);
  take_as<std::vector<nb::dict>>(
      "group", [&](const std::vector<nb::dict>& groups) { training.groups = groups_of(groups); });

  take("trainable", training.trainable);
  take("freeze", training.freeze);
  take_as<std::map<std::string, std::optional<std::int64_t>>>("padding_row", [&](const auto& rows) {
    training.padding_rows.clear();
    for (const auto& [pattern, row] : rows) training.padding_rows.push_back({pattern, row});
  });
  take("schedule", training.schedule);
  take("chunks", training.chunks);
  take_choice("recompute", training.recompute,
              {{"auto", Recompute::as_needed},
               {"none", Recompute::none},
               {"cheap", Recompute::cheap},
               {"all", Recompute::all}});
  take("seed", training.seed);
  take("batch_size", training.batch_size);
  if (take("epochs", training.epochs)) training.steps.reset();
  take("steps", training.steps);
  take("shuffle", training.shuffle);
  take("trim", training.trim);

  CheckpointOptions& checkpoints = training.checkpoints;
  take("checkpoint", checkpoints.folder);
  take("checkpoint_every", checkpoints.every);
  take("checkpoint_minutes", checkpoints.minutes);
  take("keep", checkpoints.keep);
  take("keep_best", checkpoints.keep_best);
  take("resume", checkpoints.resume);
  take("new_data", checkpoints.new_data);
}

void Keywords::read(GeneratorOptions& limits) {
  take("max_context", limits.max_context);
  take("max_sequences", limits.max_sequences);
  take("max_waiting", limits.max_waiting);
  take("cache_tokens", limits.cache_tokens);
  take("batch_tokens", limits.batch_tokens);
  take_as<bool>("no_prefix_cache", [&](bool is_off) { limits.prefix_cache = !is_off; });
}

void Keywords::read(GenerationOptions& generation) {
  take("max_new_tokens", generation.max_new_tokens);
  take("temperature", generation.temperature);
  take("top_k", generation.top_k);
  take("top_p", generation.top_p);
  take("repetition_penalty", generation.repetition_penalty);
  take("seed", generation.seed);
  take("stop_token", generation.stop_tokens);
  take("alternatives", generation.alternatives);
}

Model Keywords::model_of(nb::handle source, const OnnxOptions& onnx) {
  if (nb::isinstance<Model>(source)) return nb::cast<Model>(source);
  const auto path = nb::cast<std::filesystem::path>(source);
  return without_gil([&] { return Model{path, onnx}; });
}

Model read_for_training(nb::handle source, const nb::dict& given, PipelineOptions& options,
                        TrainingOptions& training) {
  OnnxOptions onnx;
  const auto read = [&] {
    Keywords keywords{given};
    if (!nb::isinstance<Model>(source)) keywords.read(onnx);
    keywords.read(options);
    keywords.read(training);
    keywords.finish();
    options.outputs.clear();  // It has named what the loss reads.
  };
  read();
  without_gil([&] { recall_settings(onnx, options, training); });
  read();
  return Keywords::model_of(source, onnx);
}

std::vector<ParameterGroup> groups_of(const std::vector<nb::dict>& given) {
  std::vector<ParameterGroup> groups;
  for (const nb::dict& group : given) {
    Keywords keywords{group};
    keywords.read(groups.emplace_back());
    keywords.finish();
  }
  return groups;
}

std::vector<Device> devices_of(nb::handle list) {
  std::vector<std::string> entries;
  if (!convert(list, entries))
    throw nb::type_error("devices are given as \"cuda:0,cuda:1\", or as a list of such names");
  std::string text;
  for (const std::string& entry : entries) text += entry + '\n';
  return parse_devices(text);
}

}  // namespace troupe::python
