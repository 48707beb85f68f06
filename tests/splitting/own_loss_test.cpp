#include "splitting/layers.h"

namespace troupe::pipeline {
namespace {

/// The model as an export without a free batch axis has it.
SharedModel with_fixed_rows(const std::shared_ptr<graph::FormulaModel>& model, std::int64_t rows) {
  for (graph::ModelInput& input : model->inputs) input.dimensions->front() = {rows};
  return model;
}

double evaluated(const SharedModel& model, const Tensors& inputs, TrainingConfig config) {
  config.training.learning_rate = 0;
  TrainingJob job{model, config};
  const io::StoredTensors data = stored_all(inputs);
  double loss = 0;
  TrainingLoop{job, data, &data, {.evaluated = [&](const Evaluation& score) { loss = score.loss; }}}.run();
  return loss;
}

double loss_of(const graph::FormulaModel& model, const Tensors& inputs) {
  return graph::numbers_of(whole_step(model, inputs).at("losses"))[0];
}

TEST(OwnLoss, ThatSumsOverRowsIsSplitExactly) {
  const Tensors inputs = chain_inputs(7);
  for (const Layer& loss : separable_losses) {
    const SharedModel model = chain_of({loss});
    for (const int count : {1, 3, 7}) {
      EXPECT_LE(difference(train(model, inputs, one_step(7, count)), whole_step(*model, inputs)), 1e-12)
          << loss.name << " in " << count;
    }
    EXPECT_NEAR(evaluated(model, inputs, one_step(4, 2)), loss_of(*model, inputs), 1e-12) << loss.name;
  }
}

TEST(OwnLoss, OfAnyOtherKindIsTheWholeBatchs) {
  const Tensors inputs = chain_inputs(8);
  for (const Layer& loss : inseparable_losses) {
    SCOPED_TRACE(loss.name);
    const SharedModel model = chain_of({loss});
    EXPECT_LE(difference(train(model, inputs, one_step(8, 0)), whole_step(*model, inputs)), 1e-12);
    EXPECT_REFUSAL("node \"" + loss.name + " 0\"", train(model, inputs, one_step(8, 2)));

    // An evaluation set is scored a batch at a time.
    Tensors first = inputs;
    Tensors rest = inputs;
    for (auto& [name, tensor] : first) tensor = tensor.rows(0, 5);
    for (auto& [name, tensor] : rest) tensor = tensor.rows(5, 3);
    EXPECT_NEAR(evaluated(model, inputs, one_step(5, 0)),
                (5 * loss_of(*model, first) + 3 * loss_of(*model, rest)) / 8, 1e-12);
  }
}

TEST(OwnLoss, MustBeAnOutput) {
  TrainingConfig config = one_step(4, 0);
  config.training.output = "cost";
  EXPECT_REFUSAL(R"(no output "cost")", train(chain_of({separable_losses[0]}), chain_inputs(4), config));
}

TEST(OwnLoss, WithNothingToCountIsZeroAndPassesTheCheckForNaN) {
  const SharedModel model = chain_of({*std::ranges::find(separable_losses, "masked", &Layer::name)});
  TrainingConfig config = one_step(2, 2);
  config.pipeline.observation.check_finite = true;
  const Tensors result = train(model, chain_inputs(4), config);
  EXPECT_EQ(difference(result, {{"losses", Tensor::of<double>({1}, {0})}, {"weight", model->weights()[0]}}),
            0);
}

TEST(OwnLoss, OfAModelWithFixedRowsIsThatOfAllItsMicroBatchesTogether) {
  const Tensors inputs = chain_inputs(6);
  for (const Layer& loss : separable_losses) {
    // A divisor with a floor or an offset is not the sum of its parts, and no graph shows the whole's.
    if (loss.name == "clamped" || loss.name == "guarded" || loss.name == "several") {
      EXPECT_REFUSAL("not a plain sum or mean",
                     train(with_fixed_rows(chain_of({loss}), 2), inputs, one_step(6, 0)));
      continue;
    }
    EXPECT_LE(difference(train(with_fixed_rows(chain_of({loss}), 2), inputs, one_step(6, 0)),
                         whole_step(*chain_of({loss}), inputs)),
              1e-12)
        << loss.name;
  }
  EXPECT_REFUSAL("takes exactly 2 rows at a time, and a batch of 6 cannot be split",
                 train(with_fixed_rows(chain_of({inseparable_losses[0]}), 2), inputs, one_step(6, 0)));
  EXPECT_REFUSAL("whether its loss is a sum or a mean",
                 train(with_fixed_rows(chain_of({separable_losses[0]}), 1), inputs, one_step(6, 0)));
}

}  // namespace
}  // namespace troupe::pipeline
