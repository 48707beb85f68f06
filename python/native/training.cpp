#include "arrays.h"
#include "options.h"
#include "results.h"

namespace troupe::python {
namespace {

using OwnedTrainer = Owner<Trainer>;
using Path = std::filesystem::path;

void open_trainer(OwnedTrainer* place, nb::handle source, const nb::dict& given) {
  PipelineOptions options;
  TrainingOptions training;
  const Model model = read_for_training(source, given, options, training);
  new (place) OwnedTrainer{model, options, training};
}

/// `listener` has the methods `stepped` and `evaluated`.
std::vector<double> fit(const OwnedTrainer& trainer, const nb::dict& data,
                        const std::optional<nb::dict>& evaluation, const std::optional<Path>& save,
                        const std::optional<Path>& save_adapter, nb::handle listener,
                        const std::stop_source& stop) {
  FitOptions options{.save = save.value_or(Path{}), .save_adapter = save_adapter.value_or(Path{})};
  if (evaluation) options.evaluation = dataset_of(*evaluation);
  options.stepped = [&](const FitOptions::Step& step) {
    const nb::gil_scoped_acquire gil;
    listener.attr("stepped")(step.number + 1, step.count, step.loss);
  };
  options.evaluated = [&](const Evaluation& score) {
    const nb::gil_scoped_acquire gil;
    listener.attr("evaluated")(result_of(score));
  };
  options.should_stop = [&] { return stop.stop_requested(); };
  return trainer.call(&Trainer::fit, dataset_of(data), options).losses;
}

}  // namespace

void bind_training(nb::module_& module) {
  const nb::arg given;
  const auto optional = nb::arg().none();
  nb::class_<OwnedTrainer>(module, "Trainer")
      .def("__init__", open_trainer)
      .def("fit", fit, given, optional, optional, optional, given, given)
      .def("prepare", [](const OwnedTrainer& trainer,
                         const nb::dict& batch) { trainer.call(&Trainer::prepare, tensors_of(batch)); })
      .def("step", [](const OwnedTrainer& trainer,
                      const nb::dict& batch) { return trainer.call(&Trainer::step, tensors_of(batch)); })
      .def("evaluate",
           [](const OwnedTrainer& trainer, const nb::dict& data) {
             return result_of(trainer.call(&Trainer::evaluate, dataset_of(data)));
           })
      .def("set_groups",
           [](const OwnedTrainer& trainer, const std::vector<nb::dict>& groups) {
             trainer.call(&Trainer::set_groups, groups_of(groups));
           })
      .def("set_devices", [](const OwnedTrainer& trainer,
                             nb::handle list) { trainer.call(&Trainer::set_devices, devices_of(list)); })
      .def("weights", [](const OwnedTrainer& trainer) { return arrays_of(trainer.call(&Trainer::weights)); })
      .def("model", [](const OwnedTrainer& trainer) { return trainer.call(&Trainer::model); })
      .def("save", [](const OwnedTrainer& trainer, const Path& file,
                      const std::vector<std::string>& stages) { trainer.call(&Trainer::save, file, stages); })
      .def("save_adapter", [](const OwnedTrainer& trainer,
                              const Path& folder) { trainer.call(&Trainer::save_adapter, folder); })
      .def(
          "check_saving",
          [](const OwnedTrainer& trainer, const std::optional<Path>& file,
             const std::optional<Path>& folder) {
            trainer.call(&Trainer::check_saving, file.value_or(""), folder.value_or(""));
          },
          optional, optional)
      .def("checkpoint", [](const OwnedTrainer& trainer) { trainer.call(&Trainer::checkpoint); })
      .def("close", [](const OwnedTrainer& trainer) { trainer.call(&Trainer::close); })
      .def("steps_done", [](const OwnedTrainer& trainer) { return trainer.call(&Trainer::steps_done); })
      .def("statistics",
           [](const OwnedTrainer& trainer) { return result_of(trainer.call(&Trainer::statistics)); })
      .def("plan", [](const OwnedTrainer& trainer) { return text_of(trainer.call(&Trainer::plan)); })
      .def("page", [](const OwnedTrainer& trainer) { return text_of(trainer.call(&Trainer::page)); })
      .def("report", [](const OwnedTrainer& trainer) { return text_of(trainer.call(&Trainer::report)); });
}

}  // namespace troupe::python
