#include <fmt/core.h>

#include "commands.h"
#include "demo/corpus.h"
#include "demo_text.h"
#include "troupe/text.h"

namespace troupe::cli {
namespace {

constexpr std::int64_t gpt_layers = 4;
constexpr std::int64_t gpt_width = 128;
constexpr std::int64_t gpt_context = 32;
constexpr std::int64_t demo_batch_size = 16;
constexpr std::string_view demo_devices = "cpu@11MiB,cpu@11MiB";
constexpr std::string_view demo_prompt = "Subject to the terms and conditions";

Model demo_gpt(std::int64_t vocabulary) {
  const auto hidden = [](std::int64_t layer) { return fmt::format("hidden{}", layer); };
  Model model;
  model.input("tokens", ElementType::int64, {any_size, any_size});
  model.add({"embed", {"tokens"}, {hidden(0)}}, [&](const Expression& tokens) {
    return embedding("words", tokens, vocabulary, gpt_width) +
           embedding("places", positions(tokens, 1), gpt_context, gpt_width);
  });
  for (std::int64_t layer = 0; layer < gpt_layers; ++layer) {
    const std::string name = fmt::format("block{}", layer);
    model.add({name, {hidden(layer)}, {hidden(layer + 1)}}, [&](Expression x) {
      x = x + attention(name + ".attention", layer_norm(name + ".norm1", x, gpt_width),
                        {.width = gpt_width, .heads = 4, .causal = true});
      const Expression wide =
          linear(name + ".up", layer_norm(name + ".norm2", x, gpt_width), gpt_width, 4 * gpt_width);
      return x + linear(name + ".down", gelu(wide), 4 * gpt_width, gpt_width);
    });
  }
  return model.add({"head", {hidden(gpt_layers)}, {"logits"}}, [&](const Expression& x) {
    return linear("head", layer_norm("norm", x, gpt_width), gpt_width, vocabulary);
  });
}

void try_alone(const Model& model, const Device& device, const Tensors& batch) {
  fmt::print("First, the first device alone:\n\n");
  try {
    Trainer{model, {.devices = {device}}}.prepare(batch);
    fmt::print("It fits. Cap the devices, as in --devices {}, and it will not.\n\n", demo_devices);
  } catch (const Refusal& refusal) {
    fmt::print("Refused: {}\n\n", refusal.what());
  }
}

void show_falling_loss(Trainer& trainer, std::int64_t steps, const std::function<Tensors()>& draw) {
  const std::int64_t period = std::max<std::int64_t>(steps / 15, 1);
  double first_loss = 0;
  trainer.run([&](std::int64_t step) { return step < steps ? std::optional{draw()} : std::nullopt; },
              [&](std::int64_t step, double loss) {
                if (step == 0) first_loss = loss;
                if (step != 0 && (step + 1) % period != 0 && step + 1 != steps) return;
                const auto bar = static_cast<std::size_t>(std::clamp(50 * loss / first_loss, 1.0, 60.0));
                fmt::print("step {:4}  loss {:.4f}  {}\n", step + 1, loss, std::string(bar, '#'));
                std::fflush(stdout);
              });
}

/// Attention is causal, so the words after the last are only filler, and one shape serves every request.
void complete_prompt(const Model& model, const PipelineOptions& options, const Corpus& corpus) {
  Pipeline pipeline{model, options};
  std::vector<std::int64_t> tokens = corpus.encode(demo_prompt);
  std::int64_t known = std::ssize(tokens);
  tokens.resize(gpt_context);
  fmt::print("\nPrompt:     {}\nCompletion:", demo_prompt);
  for (; known < gpt_context; ++known) {
    const Tensor logits =
        pipeline.submit({{"tokens", Tensor::of({1, gpt_context}, tokens)}}).get().at("logits");
    const auto scores =
        logits.values<float>().subspan((known - 1) * corpus.vocabulary(), corpus.vocabulary());
    tokens[known] = std::ranges::max_element(scores) - scores.begin();
    fmt::print(" {}", corpus.word(tokens[known]));
  }
  fmt::print("\n");
}

}  // namespace

Status demo_command(const Arguments& arguments) {
  PipelineOptions options = arguments.pipeline;
  if (options.devices.empty() && options.devices_file.empty()) options.devices = parse_devices(demo_devices);
  const std::vector<Device> devices = inspect_devices(options).devices;
  if (!options.devices_file.empty() && !is_regular_file(options.devices_file)) {
    options.devices = devices;  // A pipe can be read only once.
    options.devices_file.clear();
  }

  const Corpus corpus{demo_text};
  std::mt19937_64 random;
  const auto draw = [&] { return corpus.draw_batch(demo_batch_size, gpt_context, random); };
  const Tensors example = draw();
  Model model = demo_gpt(corpus.vocabulary());
  {
    const auto warm_up_and_decay = [&](std::int64_t step) {
      const double progress = static_cast<double>(step) / static_cast<double>(arguments.demo_steps);
      return std::min(static_cast<double>(step + 1) / 10, std::min(1.0, 2 * (1 - progress)));
    };
    Trainer trainer{model, options, {.learning_rate = 3e-3, .learning_rate_factor = warm_up_and_decay}};
    fmt::print("A GPT of {} layers learns the {} words of troupe's license by heart.\n", gpt_layers,
               corpus.length());
    if (devices.size() > 1) try_alone(model, devices.front(), example);
    trainer.prepare(example);
    fmt::print("As a pipeline:\n\n{}\n", trainer.plan());
    show_falling_loss(trainer, arguments.demo_steps, draw);

    model = trainer.model();
    trainer.close();
  }
  const std::filesystem::path page = std::exchange(options.observation, {}).html;
  complete_prompt(model, options, corpus);
  if (!page.empty())
    fmt::print("\nOpen {} to see the schedule, the memory and the loss.\n", printable(page.string()));
  return Status::done;
}

}  // namespace troupe::cli
