#include "model/export.h"

#include <onnx/onnx_pb.h>

#include <set>

#include "base/errors.h"
#include "base/overloaded.h"
#include "base/text.h"
#include "graph/onnx/onnx_model.h"
#include "io/tensor_proto.h"
#include "model/formula_stage.h"

namespace troupe::modeling {
namespace {

using Parts = std::vector<const ComposedModel::Part*>;

void write_attribute(onnx::AttributeProto& proto, const graph::importer::Attribute& attribute) {
  using Kind = onnx::AttributeProto;
  proto.set_type(std::visit(
      Overloaded{
          [&](std::int64_t number) { return proto.set_i(number), Kind::INT; },
          [&](double number) { return proto.set_f(static_cast<float>(number)), Kind::FLOAT; },
          [&](const std::string& text) { return proto.set_s(text), Kind::STRING; },
          [&](const Shape& list) { return proto.mutable_ints()->Add(list.begin(), list.end()), Kind::INTS; },
          [](const auto&) -> Kind::AttributeType { broken("an expression has no other attributes"); }},
      attribute));
}

/// Describes stages of expressions as a file would, so that they are saved as a loaded one is.
class FormulaWriter {
 public:
  FormulaWriter(const ComposedModel& composed, const Parts& parts, const Shapes& shapes)
      : composed_(composed) {
    constexpr int ir_version = 9;
    message_->set_ir_version(ir_version);
    message_->set_producer_name("troupe");
    message_->add_opset_import()->set_version(expression_opset);
    graph_.set_name("troupe");
    for (const ComposedModel::Part* part : parts) add_part(*part);
    add_interface(parts, shapes);
    file.message = message_;
    file.ties_are_settled = true;
  }

  graph::importer::OnnxModel file;
  std::vector<graph::ParameterIndex> indices;  ///< The composed model's, by the file's.

 private:
  void add_part(const ComposedModel::Part& part) {
    const auto& stage = static_cast<const FormulaStage&>(*part.stage);
    std::vector<std::string> names;
    for (const FormulaStage::Term& term : stage.terms) {
      const auto result = std::ranges::find(stage.results, names.size());
      std::string name = result != stage.results.end() ? stage.wiring.outputs[result - stage.results.begin()]
                                                       : stage.qualified(std::to_string(names.size()));
      std::visit(Overloaded{[&](const graph::Input& input) { name = input.name; },
                            [&](const Tensor& value) { add_tensor(name, io::stored(value), {}); },
                            [&](const graph::ModelParameter& weight) {
                              name = weight.name;
                              add_weight(part.parameters[term.place]);
                            },
                            [&](const Operator& used) {
                              onnx::NodeProto& node = add_node(stage.nodes[term.place].name, used);
                              for (const std::size_t operand : term.operands) node.add_input(names[operand]);
                              node.add_output(name);
                            }},
                 term.meaning);
      names.push_back(std::move(name));
    }
  }

  onnx::NodeProto& add_node(const std::string& name, const Operator& used) {
    onnx::NodeProto& node = *graph_.add_node();
    node.set_name(name);
    node.set_op_type(used.type);
    for (const auto& [key, attribute] : used.attributes) {
      onnx::AttributeProto& proto = *node.add_attribute();
      proto.set_name(key);
      write_attribute(proto, attribute);
    }
    return node;
  }

  void add_weight(graph::ParameterIndex index) {
    if (std::ranges::count(indices, index) > 0) return;
    const graph::ModelParameter& weight = file.parameters.emplace_back(composed_.parameters[index]);
    add_tensor(weight.name, {weight.type, weight.read}, {.parameter = indices.size()});
    indices.push_back(index);
  }

  void add_tensor(const std::string& name, io::StoredTensor contents, graph::importer::TensorUse use) {
    onnx::TensorProto& proto = *graph_.add_initializer();
    proto.set_name(name);
    proto.set_data_type(io::onnx_data_type(contents.type.element));
    proto.mutable_dims()->Add(contents.type.shape.begin(), contents.type.shape.end());
    file.tensors.push_back({name, std::move(contents)});
    file.uses.push_back(std::move(use));
  }

  /// What these stages read and do not give, and what they give and do not read.
  void add_interface(const Parts& parts, const Shapes& shapes) {
    std::vector<std::string> read;
    std::vector<std::string> given;
    for (const ComposedModel::Part* part : parts) {
      const Wiring& wiring = part->stage->wiring;
      std::ranges::copy_if(wiring.inputs, std::back_inserter(read),
                           [&](const std::string& name) { return std::ranges::count(read, name) == 0; });
      given.insert(given.end(), wiring.outputs.begin(), wiring.outputs.end());
    }
    std::vector<std::string> all = read;
    all.insert(all.end(), given.begin(), given.end());
    const std::optional<io::TensorTypes> types = composed_.probe(shapes, all);
    if (!types) refuse("the stages cannot be saved, because the value of an input decides their shapes");
    for (const std::string& name : read) {
      if (std::ranges::count(given, name) == 0) describe(*graph_.add_input(), name, types->at(name));
    }
    for (const std::string& name : given) {
      if (std::ranges::count(read, name) == 0) describe(*graph_.add_output(), name, types->at(name));
    }
  }

  /// Sizes are left free, but for those that the user declared.
  void describe(onnx::ValueInfoProto& value, const std::string& name, const TensorType& type) const {
    value.set_name(name);
    auto& tensor = *value.mutable_type()->mutable_tensor_type();
    tensor.set_elem_type(io::onnx_data_type(type.element));
    onnx::TensorShapeProto& shape = *tensor.mutable_shape();
    const auto input = std::ranges::find(composed_.inputs, name, &graph::ModelInput::name);
    for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
      auto& dimension = *shape.add_dim();
      if (input != composed_.inputs.end() && input->dimensions && (*input->dimensions)[axis].size)
        dimension.set_dim_value(type.shape[axis]);
    }
  }

  const ComposedModel& composed_;
  std::shared_ptr<onnx::ModelProto> message_ = std::make_shared<onnx::ModelProto>();
  onnx::GraphProto& graph_ = *message_->mutable_graph();
};

Parts parts_named(const ComposedModel& composed, const std::vector<std::string>& stage_names) {
  Parts parts;
  std::set<std::string> unknown{stage_names.begin(), stage_names.end()};
  for (const ComposedModel::Part& part : composed.parts) {
    if (stage_names.empty() || unknown.erase(part.stage->wiring.name) > 0) parts.push_back(&part);
  }
  if (!unknown.empty()) refuse("the model has no stage {}", quote(*unknown.begin()));
  return parts;
}

using Save = std::function<void(const graph::Model& file, const graph::TrainedContents& contents)>;

/// Hands the named stages to `save` as one file's model.
void as_one_file(const graph::Model& model, const std::vector<std::string>& stage_names, const Shapes& shapes,
                 const graph::TrainedContents& trained, const Save& save) {
  const auto* composed = dynamic_cast<const ComposedModel*>(&model);
  if (composed == nullptr) {
    for (const std::string& name : stage_names) {
      if (!name.empty()) refuse("the model has no stage {}", quote(name));
    }
    return save(model, trained);
  }
  const auto contents_by = [&](const std::vector<graph::ParameterIndex>& indices) {
    return [&](graph::ParameterIndex own) -> graph::TrainedBytes {
      if (graph::TrainedBytes bytes = trained ? trained(indices[own]) : nullptr) return bytes;
      if (!composed->replaced[indices[own]]) return nullptr;
      const graph::ModelParameter* weight = &composed->parameters[indices[own]];
      return
          [weight](const memory::ByteSink& sink) { sink(0, io::load({weight->type, weight->read}).bytes()); };
    };
  };
  const Parts parts = parts_named(*composed, stage_names);
  if (parts.size() == 1 && parts.front()->stage->onnx() != nullptr)
    return save(*parts.front()->stage->onnx(), contents_by(parts.front()->parameters));
  for (const ComposedModel::Part* part : parts) {
    if (dynamic_cast<const FormulaStage*>(part->stage.get()) != nullptr) continue;
    refuse("stage {} {}; name the stages to save", quote(part->stage->wiring.name),
           part->stage->onnx() != nullptr ? "is an ONNX model, which is saved alone"
                                          : "is C++ code, which ONNX cannot hold");
  }
  const FormulaWriter writer{*composed, parts, shapes};
  save(writer.file, contents_by(writer.indices));
}

bool names_state_dict(const std::filesystem::path& path) {
  return lower_case(path.extension().string()) == ".safetensors";
}

/// Those that have adapters, if the model has stages.
std::vector<std::string> adapted_stages(const graph::Model& model) {
  std::vector<std::string> names;
  const auto* composed = dynamic_cast<const ComposedModel*>(&model);
  if (composed == nullptr) return names;
  for (const ComposedModel::Part& part : composed->parts) {
    if (std::ranges::any_of(part.stage->parameters, &graph::ModelParameter::in_adapter))
      names.push_back(part.stage->wiring.name);
  }
  if (names.size() != 1) refuse("one stage must have adapters to save, but {} do", names.size());
  return names;
}

}  // namespace

void save_model(const graph::Model& model, const std::filesystem::path& path,
                const std::vector<std::string>& stage_names, const Shapes& shapes,
                const graph::TrainedContents& trained) {
  const auto* composed = dynamic_cast<const ComposedModel*>(&model);
  const bool for_inference = composed == nullptr || composed->training || composed->is_trained;
  as_one_file(model, stage_names, shapes, trained, [&](const graph::Model& file, const auto& contents) {
    names_state_dict(path) ? graph::save_state_dict(file, path, contents)
                           : graph::save_onnx(file, path, contents, {.for_inference = for_inference});
  });
}

void save_adapter(const graph::Model& model, const std::filesystem::path& folder,
                  const graph::TrainedContents& trained) {
  as_one_file(model, adapted_stages(model), {}, trained, [&](const graph::Model& file, const auto& contents) {
    graph::save_adapter(file, folder, contents);
  });
}

void check_saving(const graph::Model& model, const std::filesystem::path& path,
                  const std::filesystem::path& adapter_folder, const std::vector<bool>& changed) {
  const auto marks = [&](graph::ParameterIndex index) -> graph::TrainedBytes {
    if (!changed[index]) return nullptr;
    return [](const memory::ByteSink& /*sink*/) {};
  };
  if (names_state_dict(path)) as_one_file(model, {}, {}, marks, graph::check_state_dict);
  if (adapter_folder.empty()) return;
  as_one_file(model, adapted_stages(model), {}, marks, [&](const graph::Model& file, const auto& contents) {
    graph::check_adapter(file, adapter_folder, contents);
  });
}

}  // namespace troupe::modeling
