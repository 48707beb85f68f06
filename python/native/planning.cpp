#include "arrays.h"
#include "options.h"
#include "results.h"

namespace troupe::python {
namespace {

nb::object plan_inference(nb::handle source, const nb::dict& given, const nb::dict& inputs) {
  PipelineOptions options;
  const Model model = read_for_inference(source, given, options);
  const Dataset data = dataset_of(inputs);
  return result_of(without_gil([&] { return make_plan(model, data, options); }));
}

nb::object plan_training(nb::handle source, const nb::dict& given, const nb::dict& batch) {
  PipelineOptions options;
  TrainingOptions training;
  const Model model = read_for_training(source, given, options, training);
  const Dataset data = dataset_of(batch);
  return result_of(without_gil([&] { return make_plan(model, data, options, training); }));
}

nb::object plan_generation(nb::handle source, const nb::dict& given) {
  PipelineOptions options;
  GeneratorOptions limits;
  const Model model = read_for_inference(source, given, options, limits);
  return result_of(without_gil([&] { return make_plan(model, options, limits); }));
}

bool has_gpu(nb::handle list) {
  const std::vector<Device> devices =
      list.is_none() ? without_gil([] { return inspect_devices().devices; }) : devices_of(list);
  return std::ranges::count(devices, DeviceKind::cuda, &Device::kind) > 0;
}

/// The names of a file's inputs, and of its outputs.
std::array<std::vector<std::string>, 2> interface_of(const std::filesystem::path& file) {
  const OnnxSummary summary = inspect_onnx(file);
  std::array<std::vector<std::string>, 2> names;
  for (const OnnxSummary::Value& input : summary.inputs) names[0].push_back(input.name);
  for (const OnnxSummary::Value& output : summary.outputs) names[1].push_back(output.name);
  return names;
}

}  // namespace

void bind_planning(nb::module_& module) {
  module.def("plan_inference", plan_inference);
  module.def("plan_training", plan_training);
  module.def("plan_generation", plan_generation);
  module.def("has_gpu", has_gpu, nb::arg().none());
  module.def("interface_of", interface_of, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace troupe::python
