// Loading and saving: the structure of models, their weights, and the files that are refused.

#include "support/files.h"

#include <algorithm>
#include <numeric>

#include "graph/inspect.h"
#include "graph/onnx/limits.h"
#include "models/tiny_models.h"
#include "onnx/running.h"
#include "support/throws.h"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;
using graph::load_onnx;
using Names = std::vector<std::string>;
using Numbers = std::vector<double>;
constexpr ElementType float32 = ElementType::float32;

Tensor floats(const std::vector<float>& values) { return Tensor::of({std::ssize(values)}, values); }

template <class Named>
Names names_of(const std::vector<Named>& all) {
  Names names;
  std::ranges::transform(all, std::back_inserter(names), &Named::name);
  return names;
}

/// y = x + w, with w = [1, 2] in external data as the entries say.
OnnxFile external_sum(std::map<std::string, std::string> entries) {
  OnnxFile file;
  file.initializers.push_back({"w", floats({1, 2}), std::move(entries)});
  file.output("y", file.node("Add", {file.input("x", float32, {2}), "w"}));
  return file;
}

class OnnxFiles : public testing::Test {
 protected:
  std::shared_ptr<const graph::Model> load(const OnnxFile& file,
                                           const graph::LoadOptions& options = {}) const {
    return load_onnx(file.save(path), options);
  }

  static Numbers y_of(const graph::Model& model, const std::vector<float>& x) {
    return numbers_in(interpret(model, {{"x", floats(x)}}).at("y"));
  }

  void write_weights(const fs::path& name, std::size_t offset = 0) const {
    fs::create_directories((folder / name).parent_path());
    std::ofstream stream{folder / name, std::ios::binary};
    const std::array<float, 2> weights{1, 2};
    stream.seekp(static_cast<std::streamoff>(offset))
        .write(reinterpret_cast<const char*>(weights.data()), sizeof weights);
  }

  TemporaryFolder folder;
  fs::path path = folder / "model.onnx";
};

TEST_F(OnnxFiles, SortsNodesAndGivesEachANameOfItsOwn) {
  OnnxFile file;
  file.input("x", float32, {-1});
  file.nodes = {{"Add", {"b", "a"}, {"y"}, {}, "twin"},
                {"Neg", {"a"}, {"c"}},
                {"Relu", {"x"}, {"a"}, {}, "twin"},
                {"Neg", {"c"}, {"b"}}};
  file.outputs = {"y"};
  const auto model = load(file);
  EXPECT_EQ(names_of(model->nodes), (Names{"twin", "Neg", "Neg#2", "twin#2"}));
  EXPECT_EQ(y_of(*model, {-1, 2, 3}), (Numbers{0, 4, 6}));
}

TEST_F(OnnxFiles, AcceptsLooseInterfaces) {
  OnnxFile file;
  file.input("unused", ElementType::int8, {"n"});
  file.input("w", float32, {2});
  file.initializer("w", floats({5, 6}));
  file.outputs = {file.input("x", float32, {"n"}), "w", "w"};
  const auto model = load(file);
  EXPECT_EQ(names_of(model->inputs), (Names{"unused", "x"}));
  EXPECT_EQ(names_of(model->optional_inputs), Names{"w"});
  EXPECT_EQ(model->outputs, (Names{"x", "w"}));
  const Tensors outputs = interpret(*model, {{"x", floats({7})}});
  EXPECT_EQ(numbers_in(outputs.at("x")), Numbers{7});
  EXPECT_EQ(numbers_in(outputs.at("w")), (Numbers{5, 6}));
}

TEST_F(OnnxFiles, LowersOnlyWhatTheWantedOutputsNeed) {
  OnnxFile file;
  file.output("y", file.node("Neg", {file.input("x", float32, {"n", 2})}));
  file.output("z", file.node("Neg", {file.input("other", float32, {1})}));
  const auto model = load(file);
  EXPECT_EQ(model->lower({.shapes = {{"x", {3, 2}}}, .outputs = {"y"}}).nodes.size(), 2);
  EXPECT_REFUSAL(R"(input "other" is not given)", model->lower({.shapes = {{"x", {3, 2}}}}));
  EXPECT_REFUSAL(R"(no output "w"; it has "y")", model->lower({.outputs = {"w"}}));
  EXPECT_REFUSAL("must have the shape [n, 2], got [3, 3]", model->lower({.shapes = {{"x", {3, 3}}}}));
}

TEST_F(OnnxFiles, NamesTheNodeThatShapesDoNotSuit) {
  OnnxFile file;
  file.output(
      "y", file.node("MatMul", {file.input("x", float32, {"n"}), file.initializer("w", floats({1, 2}))}, {},
                     "fc"));
  EXPECT_REFUSAL(R"(MatMul "fc": inner dimensions must match)", y_of(*load(file), {1, 2, 3}));
}

TEST_F(OnnxFiles, BindsOnlyTheInputsThatDecideAShape) {
  OnnxFile file;
  file.output(
      "y", file.node("Tile", {file.input("x", float32, {2}), file.input("times", ElementType::int64, {1})}));
  const auto model = load(file);
  const Tensors inputs{{"x", floats({1, 2})}, {"times", Tensor::of<std::int64_t>({1}, {2})}};
  const Tensors bound = model->lower(binding_for(inputs)).bound_inputs;
  EXPECT_TRUE(bound.size() == 1 && bound.contains("times"));
  EXPECT_EQ(numbers_in(interpret(*model, inputs).at("y")), (Numbers{1, 2, 1, 2}));
  EXPECT_REFUSAL(R"("times" decides a shape)", model->lower({.shapes = {{"x", {2}}, {"times", {1}}}}));
}

TEST_F(OnnxFiles, LeavesAComputedSizeToTheDevicesAndComputesNothingTwice) {
  OnnxFile file;
  const auto product = file.node(
      "MatMul",
      {file.input("x", float32, {2}), file.initializer("w", Tensor::of<float>({2, 3}, {1, 0, 2, 1, 0, 2}))});
  file.output("y", file.node("Compress", {product, file.node("Cast", {product}, {{"to", 9}})}));
  const auto model = load(file);
  Tensors inputs{{"x", floats({1, 2})}};
  std::vector<std::ptrdiff_t> products;
  for (bool is_partial = true; is_partial;) {
    graph::Binding binding = binding_for(inputs);
    binding.computed_sizes = graph::ComputedSizes::deferred;
    const graph::Graph round = model->lower(binding);
    EXPECT_FALSE(round.bound_inputs.contains("x"));
    products.push_back(std::ranges::count_if(round.nodes, graph::is_product));
    inputs.merge(graph::Interpreter{round, inputs, weights_of(*model)}.outputs());
    is_partial = round.is_partial;
  }
  EXPECT_EQ(products, (std::vector<std::ptrdiff_t>{1, 0}));
  EXPECT_EQ(numbers_in(inputs.at("y")), (Numbers{3, 6}));
}

TEST_F(OnnxFiles, ExpandsLocalFunctions) {
  OnnxFunction leak{"local", "Leak", {}, {{"slope", 0.5}}};
  OnnxGraph& body = leak.body;
  const auto leaked =
      body.node("LeakyRelu", {body.input("in", {}, {})}, {{"alpha", AttributeReference{"slope"}}}, "leak");
  body.output("out", body.node("Clip", {leaked, "", body.input("top", {}, {})}, {}, "clip"));
  OnnxFile file;
  file.functions = {leak};
  file.nodes.push_back({"Leak", {file.input("x", float32, {2})}, {"a"}, {}, "first", "local"});
  const auto top = file.initializer("top", Tensor::of<float>({}, {3}));
  file.nodes.push_back({"Leak", {"a", top}, {"y"}, {{"slope", 0.25}}, "second", "local"});
  file.outputs = {"y"};
  const auto model = load(file);
  EXPECT_EQ(names_of(model->nodes), (Names{"first/leak", "first/clip", "second/leak", "second/clip"}));
  EXPECT_EQ(y_of(*model, {-8, 8}), (Numbers{-1, 3}));
}

TEST_F(OnnxFiles, LowersOnlyTheBranchThatIsTaken) {
  const auto pair = std::make_shared<OnnxGraph>();
  pair->output("sum", pair->node("Add", {"x", "w"}, {}, "inner"));
  const auto other = std::make_shared<OnnxGraph>();
  other->outputs = {"x"};
  OnnxFile file;
  file.nodes.push_back({"If", {"is_pair.out"}, {"y"}, {{"then_branch", pair}, {"else_branch", other}}, "if"});
  file.nodes.push_back({"Neg", {file.initializer("v", floats({1, 2}))}, {"w"}});
  file.node("Equal", {file.node("Shape", {file.input("x", float32, {"n"})}), file.integers({2})}, {},
            "is_pair");
  file.outputs = {"y"};
  const auto model = load(file);
  EXPECT_EQ(model->nodes[model->nodes.size() - 2].name, "inner");
  EXPECT_EQ(y_of(*model, {5, 5}), (Numbers{4, 3}));
  EXPECT_EQ(y_of(*model, {5, 6, 7}), (Numbers{5, 6, 7}));
}

TEST_F(OnnxFiles, ReadsModulePathsOfBothExporters) {
  OnnxFile file;
  const auto w = file.initializer("w", floats({1}));
  file.node("Neg", {w}, {}, "/body/layers/layers.0/fc/Neg");
  file.output("y", file.node("Neg", {w}));
  file.nodes.back().metadata = {{"namespace", ": Net/head: Block/head.fc: Linear/neg: aten.neg.default"}};
  EXPECT_EQ(load(file)->parameters.at(0).module_paths, (Names{"body.layers.0.fc", "head.fc"}));
}

TEST_F(OnnxFiles, TellsWeightsFromConstantsAndStatistics) {
  OnnxFile file = tiny_cnn();
  file.node("Mul",
            {file.initializer("scalar", Tensor::of<float>({}, {2})), file.constant(random_floats({100}, 1))});
  file.node("Reshape", {"logits", file.initializer("shape", Tensor::of<std::int64_t>({1}, {-1}))});
  Names fixed;
  for (const auto model = load(file); const auto& parameter : model->parameters) {
    if (!parameter.learnable) fixed.push_back(parameter.name);
    EXPECT_TRUE(parameter.name != "scalar" && parameter.name != "shape");
  }
  EXPECT_EQ(fixed, (Names{"norm.running_mean", "norm.running_var", "Constant_11"}));
}

TEST_F(OnnxFiles, PartsVectorsThatPyTorchMerged) {
  OnnxFile file;
  file.producer = "pytorch";
  file.nodes.push_back(
      {"Identity", {file.initializer("a.bias", random_floats({300}, 1))}, {"b.bias"}, {}, "Identity_0"});
  file.output("y", file.node("Sub", {"a.bias", "b.bias"}));
  const auto model = load(file);
  EXPECT_EQ(names_of(model->parameters), (Names{"a.bias", "b.bias"}));
  EXPECT_EQ(numbers_in(interpret(*model, {}).at("y")), Numbers(300));
}

TEST_F(OnnxFiles, UpdatesRunningStatisticsInTrainingMode) {
  OnnxFile file;
  file.output("y", file.node("BatchNormalization",
                             {file.input("x", float32, {"n"}), file.initializer("scale", floats({1})),
                              file.initializer("bias", floats({0})), file.initializer("mean", floats({1})),
                              file.initializer("variance", floats({2}))},
                             {{"training_mode", 1}, {"momentum", 0.5}, {"epsilon", 0.0}}));
  const auto model = load(file);
  const Tensors inputs{{"x", floats({1, 5})}};
  const graph::Graph graph = model->lower(binding_for(inputs));
  const graph::Interpreter values{graph, inputs, weights_of(*model)};
  EXPECT_EQ(numbers_in(values.outputs().at("y")), (Numbers{-1, 1}));
  std::map<std::string, Numbers> updated;
  for (const auto& entry : graph.statistics) {
    updated[model->parameters[entry.parameter].name] = numbers_in(values.value(entry.node));
  }
  EXPECT_EQ(updated, (decltype(updated){{"mean", {2}}, {"variance", {3}}}));
}

TEST_F(OnnxFiles, DropsOutAtTheGivenRatio) {
  OnnxFile file;
  file.output("y", file.node("Dropout", {file.input("x", float32, {"n"}), file.number(0.75F),
                                         file.constant(Tensor::of<bool>({}, {true}))}));
  const Numbers y = y_of(*load(file), std::vector<float>(10'000, 1));
  EXPECT_NEAR(std::ranges::count(y, 4), 2'500, 200);
  EXPECT_EQ(std::ranges::count(y, 4) + std::ranges::count(y, 0), 10'000);
}

TEST_F(OnnxFiles, LoadsALongChainInReverseOrder) {
  constexpr int length = 30'000;
  OnnxFile file;
  std::string value = file.input("x", float32, {1});
  for (int node = 0; node < length; ++node) value = file.node("Neg", {value});
  file.output("y", value);
  for (OnnxNode& node : file.nodes) node.name = "same";
  std::ranges::reverse(file.nodes);
  EXPECT_EQ(load(file)->lower({.shapes = {{"x", {1}}}}).nodes.size(), length + 1);
}

// Weights.

TEST_F(OnnxFiles, ReadsExternalDataWithNoLengthPastFourGibibytes) {
  constexpr std::size_t offset = (std::size_t{1} << 32U) + 12;
  write_weights("data/w.bin", offset);
  const auto model = load(external_sum({{"location", "./data/w.bin"}, {"offset", std::to_string(offset)}}));
  EXPECT_EQ(y_of(*model, {10, 20}), (Numbers{11, 22}));
}

TEST_F(OnnxFiles, FollowsTheLinksOfTheHuggingFaceCache) {
  write_weights("blobs/b2");
  external_sum({{"location", "model.onnx_data"}}).save(folder / "blobs/a1");
  fs::create_directories(folder / "snapshots/main");
  fs::create_symlink("../../blobs/a1", folder / "snapshots/main/model.onnx");
  fs::create_symlink("../../blobs/b2", folder / "snapshots/main/model.onnx_data");
  EXPECT_EQ(y_of(*load_onnx(folder / "snapshots/main/model.onnx"), {0, 0}), (Numbers{1, 2}));
}

TEST_F(OnnxFiles, RefusesExternalDataOutsideTheFolder) {
  write_weights("w.bin");
  fs::create_directory(folder / "inner");
  fs::create_symlink("../w.bin", folder / "inner/link.bin");
  fs::create_directory_symlink("..", folder / "inner/up");
  for (const std::string& location :
       Names{"../w.bin", "a/../../w.bin", folder / "w.bin", "link.bin", "up/w.bin"}) {
    EXPECT_REFUSAL("outside the model's folder",
                   load_onnx(external_sum({{"location", location}}).save(folder / "inner/model.onnx")))
        << location;
  }
}

TEST_F(OnnxFiles, PlansWithoutWeightsButSaysWhatIsWrongWithThem) {
  const auto check = [&] {
    const auto model = load(external_sum({{"location", "w.bin"}}), {.tie_copies = true});
    EXPECT_EQ(model->lower({.shapes = {{"x", {2}}}}).outputs.size(), 1);
    model->check_weights();
  };
  EXPECT_REFUSAL("w.bin", check());
  folder.write("w.bin", "1234");
  EXPECT_REFUSAL("truncated", check());
  folder.write("w.bin", "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 8\n");
  EXPECT_REFUSAL("Git LFS", check());
  EXPECT_REFUSAL("Git LFS", load_onnx(folder / "w.bin"));
}

TEST_F(OnnxFiles, TakesAnExternalLengthOfZeroFromTheShape) {
  write_weights("w.bin", 4);
  EXPECT_EQ(y_of(*load(external_sum({{"location", "w.bin"}, {"offset", "4"}, {"length", "0"}})), {0, 0}),
            (Numbers{1, 2}));
}

TEST_F(OnnxFiles, RefusesImpossibleSizes) {
  EXPECT_REFUSAL("has 4 bytes, but float32[2] takes 8",
                 load(external_sum({{"location", "w"}, {"length", "4"}})));
  EXPECT_REFUSAL("not a number of bytes", load(external_sum({{"location", "w"}, {"offset", "-1"}})));
  EXPECT_REFUSAL("overflows", load(external_sum({{"location", "w"}, {"offset", "18446744073709551615"}})));
  OnnxFile file;
  file.output("y", file.node("ConstantOfShape", {file.integers({1LL << 31, 1LL << 31, 1LL << 31})}));
  EXPECT_REFUSAL("ConstantOfShape", load(file)->lower({}));
}

TEST_F(OnnxFiles, RefusesSizesThatLoweringWouldSpendGigabytesOn) {
  const auto lower = [&](const std::function<std::string(OnnxFile&)>& formula) {
    OnnxFile file;
    file.output("y", formula(file));
    load(file)->lower({.shapes = {{"x", {1 << 30}}}});
  };
  const auto resized = [](std::int64_t size) {
    return [size](OnnxFile& file) {
      return file.node("Resize", {file.input("x", float32, {"n"}), "", "", file.integers({size})},
                       {{"mode", "linear"}, {"antialias", 1}});
    };
  };
  EXPECT_REFUSAL("can resize an axis to at most", lower(resized(1 << 29)));
  EXPECT_REFUSAL("too large a filter", lower(resized(1)));
  EXPECT_REFUSAL("decides a shape may have at most", lower([](OnnxFile& file) {
                   return file.node("NonZero", {file.node("ConstantOfShape", {file.integers({1LL << 40})})});
                 }));
}

TEST_F(OnnxFiles, LeavesInlineWeightsOnDisk) {
  OnnxFile file;
  const Tensor weights = random_floats({1000}, 1);
  file.outputs = {file.initializer("w", weights)};
  const auto model = load(file);
  const std::size_t start =
      contents_of(path).find(reinterpret_cast<const char*>(weights.bytes().data()), 0, 16);
  std::fstream{path, std::ios::in | std::ios::out}
      .seekp(static_cast<std::streamoff>(start))
      .write("\0\0\0\0", 4);
  EXPECT_EQ(weights_of(*model).at(0).values<float>()[0], 0);
}

TEST_F(OnnxFiles, TiesATransposedCopyWithoutChangingTheAnswer) {
  const OnnxFile file = tiny_gpt({.layers = 1, .vocabulary = 1100, .stores_head_apart = true});
  const auto apart = load(file);
  const auto tied = load(file, {.tie_copies = true});
  EXPECT_EQ(tied->parameters.size(), apart->parameters.size() - 1);
  EXPECT_EQ(tied->parameters.at(0).tied_copies, Names{"head.weight"});
  const Tensors inputs{{"input_ids", random_integers({2, 3}, 1, 1100)}};
  EXPECT_TRUE(
      is_close(interpret(*tied, inputs).at("logits"), interpret(*apart, inputs).at("logits"), 1e-5, 1e-5));
}

TEST_F(OnnxFiles, TiesAHeadOnlyToATableThatIsWhollyEqualAndNotUniform) {
  const auto parameters_for = [&](const Tensor& table, const Tensor& head) {
    OnnxFile file;
    const auto rows =
        file.node("Gather", {file.initializer("table", table), file.input("x", ElementType::int64, {1})});
    file.output("y", file.node("Gemm", {rows, file.initializer("head", head)}, {{"transB", 1}}));
    return names_of(load(file, {.tie_copies = true})->parameters);
  };
  const Tensor table = random_floats({1100, 2}, 1);
  const Tensor almost = random_floats({1100, 2}, 1);
  almost.values<float>()[2150] += 1;
  const Tensor zeros = Tensor::of<float>({2, 2}, {0, 0, 0, 0});
  EXPECT_EQ(parameters_for(table, table), Names{"table"});
  EXPECT_EQ(parameters_for(table, almost), (Names{"table", "head"}));
  EXPECT_EQ(parameters_for(zeros, zeros), (Names{"table", "head"}));
}

TEST_F(OnnxFiles, TiesMatricesThatAreMerelyEqualOnlyIfAsked) {
  OnnxFile file;
  for (const char* name : {"a", "b", "c"})
    file.outputs.push_back(file.initializer(name, random_floats({3, 2}, 1)));
  EXPECT_EQ(names_of(load(file, {.tie_copies = true})->parameters), (Names{"a", "b", "c"}));
  EXPECT_EQ(names_of(load(file, {.tie_copies = true, .tie = {"[ac]"}})->parameters), (Names{"a", "b"}));
  file.initializers.back().tensor = random_floats({3, 2}, 2);
  EXPECT_REFUSAL("nothing to tie", load(file, {.tie_copies = true, .tie = {"c"}}));
}

// Refusals.

TEST_F(OnnxFiles, ListsEverythingUnsupportedAtOnce) {
  OnnxFile file;
  const auto x = file.input("x", float32, {1});
  std::string value = file.node("Unheard", {file.node("Unheard", {x}, {}, "first")}, {}, "second");
  value = file.node("Relu", {file.node("Cast", {value}, {{"to", 8}}, "to text")}, {{"leak", 1}}, "future");
  value = file.node("Pad", {value}, {{"mode", "mirror"}}, "border");
  file.nodes.push_back({"Relu", {value}, {"y"}, {}, "custom\n", "acme"});
  file.outputs = {"y"};
  for (const char* line :
       {"model.onnx", R"(the operator Unheard, at "first")", R"("second")",
        R"(Cast with to = string, at "to text")", R"(Relu with the attribute leak, at "future")",
        R"(Pad with mode = mirror, at "border")", R"(the operator acme.Relu, at "custom\x0a")"}) {
    EXPECT_REFUSAL(line, load(file)->check_support({}));
  }
}

TEST_F(OnnxFiles, RefusesGraphsThatCannotRun) {
  OnnxFile file;
  file.outputs = {"y"};
  file.nodes = {{"Neg", {"a"}, {"y"}, {}, "hen"}, {"Neg", {"y"}, {"a"}, {}, "egg"}};
  EXPECT_REFUSAL(R"(cycle, through "hen")", load(file));
  file.nodes.pop_back();
  EXPECT_REFUSAL(R"("hen" reads "a", which no node)", load(file));
  file.nodes.push_back(file.nodes.front());
  EXPECT_REFUSAL(R"("y" is defined twice)", load(file));
}

TEST_F(OnnxFiles, RefusesWhatLiesBeyondTheLimits) {
  OnnxFile file = tiny_mlp();
  file.opset = graph::importer::opset_max + 1;
  EXPECT_REFUSAL("uses opset", load(file));

  file = {};
  file.outputs = {file.input("x", float32, std::vector<OnnxDimension>(graph::importer::rank_max + 1, 1))};
  EXPECT_REFUSAL("a rank above", load(file));

  file = {};
  file.nodes = {{"F", {}, {}, {}, "", "local"}};
  file.functions = {{"local", "F", file}};
  EXPECT_REFUSAL("recursive", load(file));

  // Each function calls the next ten times.
  file.functions.clear();
  for (std::string name = "F"; name.size() < 12; name += 'F') {
    file.functions.push_back(
        {"local", name, {.nodes = std::vector<OnnxNode>(10, {name + 'F', {}, {}, {}, "", "local"})}});
  }
  EXPECT_REFUSAL("more than 1000000 nodes", load(file));
}

TEST_F(OnnxFiles, RefusesEveryTruncation) {
  const std::string whole = contents_of(tiny_mlp({20, 20, 2}).save(path));
  for (std::size_t size = 0; size < whole.size(); size += size < 200 || size + 50 > whole.size() ? 1 : 37) {
    EXPECT_REFUSAL("model.onnx", load_onnx(folder.write("model.onnx", whole.substr(0, size)))) << size;
  }
}

// Saving.

/// Stands in for training: every parameter but the second is negated, and arrives in two parts.
graph::TrainedContents negated(const graph::Model& model) {
  return [&model](graph::ParameterIndex index) -> graph::TrainedBytes {
    if (index == 1) return {};
    return [&parameter = model.parameters[index]](const memory::ByteSink& sink) {
      const Tensor tensor = io::load({parameter.type, parameter.read});
      for (float& value : tensor.values<float>()) value = -value;
      sink(0, tensor.bytes().first(6));
      sink(6, tensor.bytes().subspan(6));
    };
  };
}

void expect_negated(const graph::Model& saved, const OnnxFile& original) {
  ASSERT_EQ(saved.parameters.size(), original.initializers.size());
  EXPECT_EQ(names_of(saved.nodes), names_of(original.nodes));
  const std::vector<Tensor> weights = weights_of(saved);
  for (std::size_t index = 0; index < weights.size(); ++index) {
    const std::string& name = saved.parameters[index].name;
    Numbers expected =
        numbers_in(std::ranges::find(original.initializers, name, &OnnxInitializer::name)->tensor);
    for (double& value : expected) value = index == 1 ? value : -value;
    EXPECT_EQ(numbers_in(weights[index]), expected) << name;
  }
}

TEST_F(OnnxFiles, SavesTrainedWeightsAndTheirTiedCopiesOverTheSource) {
  const OnnxFile file = tiny_gpt({.stores_head_apart = true});
  const auto model = load(file, {.tie_copies = true});
  for (int time = 0; time < 2; ++time) {
    graph::save_onnx(*model, path, negated(*model));
    expect_negated(*load_onnx(path), file);
  }
  EXPECT_EQ(entries_of(folder.path()), std::set<std::string>{"model.onnx"});
}

TEST_F(OnnxFiles, SavesALargeModelWithDataBesideIt) {
  OnnxFile file = tiny_gpt({.stores_head_apart = true});
  file.data_file = "model.onnx.data";
  const auto model = load(file, {.tie_copies = true});
  for (const char* data : {"model.onnx.1.data", "model.onnx.data"}) {
    graph::save_onnx(*model, path, negated(*model), {.single_file_max = 1_KiB});
    expect_negated(*load_onnx(path), file);
    EXPECT_EQ(entries_of(folder.path()), (std::set<std::string>{"model.onnx", data}));
  }
}

TEST_F(OnnxFiles, AFailedSaveChangesNothing) {
  OnnxFile file = tiny_gpt();
  file.data_file = "model.onnx.data";
  const auto model = load(file);
  const auto both = [&] { return contents_of(path) + contents_of(folder / file.data_file); };
  const std::string before = both();
  {
    const FullDisk full{30'000};
    EXPECT_ERROR("model.onnx", graph::save_onnx(*model, path, negated(*model), {.single_file_max = 1_KiB}));
  }
  EXPECT_EQ(both(), before);
  EXPECT_EQ(entries_of(folder.path()).size(), 2);
}

}  // namespace
}  // namespace troupe::test
