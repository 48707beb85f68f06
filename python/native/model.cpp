#include <thread>

#include "arrays.h"
#include "options.h"

namespace troupe::python {
namespace {

using NamedType = std::pair<std::string, Shape>;

class FunctionStage final : public Stage {
 public:
  FunctionStage(nb::callable run, nb::callable signature, bool independent_rows)
      : run_(std::move(run)), signature_(std::move(signature)), independent_rows_(independent_rows) {}

  ~FunctionStage() override {
    const nb::gil_scoped_acquire gil;
    run_.reset();
    signature_.reset();
  }

  StageTraits traits() const override { return {.independent_rows = independent_rows_, .movable = true}; }

  Signature signature(const std::vector<TensorType>& inputs) const override {
    const nb::gil_scoped_acquire gil;
    std::vector<NamedType> given;
    given.reserve(inputs.size());
    for (const TensorType& type : inputs) given.emplace_back(to_string(type.element), type.shape);
    Signature signature;
    for (const auto& [element, shape] : nb::cast<std::vector<NamedType>>(signature_(given)))
      signature.outputs.push_back({element_named(element), shape});
    return signature;
  }

  void run(StageCall& call) override {
    if (call.device.kind == DeviceKind::host) return apply(call.inputs, call.outputs);
    // The thread that drives a GPU must not wait for its inputs.
    helper_ = std::jthread{[this, inputs = call.inputs, outputs = call.outputs, done = call.finish_later()] {
      try {
        apply(inputs, outputs);
      } catch (...) {
        return done(std::current_exception());
      }
      done(nullptr);
    }};
  }

  void tear_down() noexcept override { helper_ = {}; }

 private:
  /// The function gets copies, since it might keep them.
  void apply(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) const {
    std::vector<Tensor> tensors;
    for (const Tensor& input : inputs) input.copy_to(tensors.emplace_back(input.type()));
    {
      const nb::gil_scoped_acquire gil;
      nb::list arrays;
      for (const Tensor& tensor : std::exchange(tensors, {})) arrays.append(array_of(tensor));
      for (const nb::handle result : run_(arrays)) tensors.push_back(tensor_of(result));
    }
    if (tensors.size() != outputs.size())
      throw Error{"it is wired to " + std::to_string(outputs.size()) + " outputs, but gave " +
                  std::to_string(tensors.size())};
    for (std::size_t place = 0; place < outputs.size(); ++place) {
      if (tensors[place].type() != outputs[place].type()) {
        throw Error{"it gave " + to_string(tensors[place].type()) + " in place of " +
                    to_string(outputs[place].type()) + "; say what it gives with `returns`"};
      }
      tensors[place].copy_to(outputs[place]);
    }
  }

  nb::callable run_;
  nb::callable signature_;
  bool independent_rows_;
  std::jthread helper_;
};

OnnxOptions onnx_options_of(const nb::dict& given) {
  Keywords keywords{given};
  OnnxOptions onnx;
  keywords.read(onnx);
  keywords.finish();
  return onnx;
}

}  // namespace

void bind_model(nb::module_& module) {
  using Names = std::vector<std::string>;
  using Path = std::filesystem::path;
  nb::class_<Wiring>(module, "Wiring")
      .def(nb::init<std::string, Names, Names, std::optional<int>>(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none());
  nb::class_<Model>(module, "Model")
      .def(nb::init<>())
      .def_static("load",
                  [](nb::handle file, const nb::dict& options) {
                    return Keywords::model_of(file, onnx_options_of(options));
                  })
      .def("input", [](Model& model, const std::string& name, const std::string& element,
                       const Shape& shape) { model.input(name, element_named(element), shape); })
      .def("add_file", [](Model& model, const Wiring& wiring, const Path& file,
                          const nb::dict& options) { model.add(wiring, file, onnx_options_of(options)); })
      .def("add_function",
           [](Model& model, const Wiring& wiring, nb::callable run, nb::callable signature,
              bool independent_rows) {
             model.add(wiring, std::make_shared<FunctionStage>(std::move(run), std::move(signature),
                                                               independent_rows));
           })
      .def("weight",
           [](const Model& model, const std::string& name) {
             return array_of(without_gil([&] { return model.weight(name); }));
           })
      .def("save", &Model::save, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace troupe::python
