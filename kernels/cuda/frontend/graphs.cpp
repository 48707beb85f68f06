#include "kernels/cuda/frontend/graphs.h"

#include "kernels/cuda/library_calls/attention.h"
#include "kernels/cuda/library_calls/convolution.h"

namespace troupe::kernels::cuda {
namespace {

using frontend::graph::Tensor_attributes;
using TensorHandle = std::shared_ptr<Tensor_attributes>;
using Role = FusedAttention::Role;

frontend::DataType_t frontend_type(ElementType element) {
  switch (element) {
    case ElementType::float16: return frontend::DataType_t::HALF;
    case ElementType::bfloat16: return frontend::DataType_t::BFLOAT16;
    case ElementType::float64: return frontend::DataType_t::DOUBLE;
    default: return frontend::DataType_t::FLOAT;
  }
}

class GraphWriter {
 public:
  GraphWriter(frontend::graph::Graph& graph, ElementType element) : graph_(graph) {
    const auto wide = frontend_type(element == ElementType::float64 ? element : ElementType::float32);
    graph.set_io_data_type(frontend_type(element))
        .set_intermediate_data_type(wide)
        .set_compute_data_type(wide);
  }

  void add(const DirectConvolution& convolution) {
    using namespace frontend::graph;
    const auto& [pass, image, weights, result, window] = convolution;
    if (pass == Convolution::Pass::forward) {
      const auto given = inputs(std::array{image, weights});
      output(graph_.conv_fprop(given[0], given[1], settings_of<Conv_fprop_attributes>(window)), result);
    } else if (pass == Convolution::Pass::image_gradient) {
      const auto given = inputs(std::array{result, weights});
      output(graph_.conv_dgrad(given[0], given[1], settings_of<Conv_dgrad_attributes>(window)), image);
    } else {
      const auto given = inputs(std::array{result, image});
      output(graph_.conv_wgrad(given[0], given[1], settings_of<Conv_wgrad_attributes>(window)), weights);
    }
  }

  void add(const FusedAttention& attention) {
    using enum Role;
    const std::map<Role, Piece>& tensors = attention.tensors;
    const auto [q, k, v] = inputs(std::array{tensors.at(queries), tensors.at(keys), tensors.at(values)});
    if (!attention.is_gradient()) {
      auto settings = settings_of<frontend::graph::SDPA_attributes>(attention);
      const auto made = graph_.sdpa(q, k, v, settings.set_generate_stats(tensors.contains(statistics)));
      output(made[0], tensors.at(result));
      if (tensors.contains(statistics)) output(made[1], tensors.at(statistics));
      return;
    }
    const auto kept =
        inputs(std::array{tensors.at(result), tensors.at(result_gradient), tensors.at(statistics)});
    auto settings = settings_of<frontend::graph::SDPA_backward_attributes>(attention);
    const auto made = graph_.sdpa_backward(q, k, v, kept[0], kept[1], kept[2],
                                           settings.set_deterministic_algorithm(attention.is_deterministic));
    output(made[0], tensors.at(queries_gradient));
    output(made[1], tensors.at(keys_gradient));
    output(made[2], tensors.at(values_gradient));
  }

  std::vector<Place> places;

 private:
  template <class Settings>
  static Settings settings_of(const Window& window) {
    return Settings{}
        .set_padding(window.padding_before)
        .set_stride(window.strides)
        .set_dilation(window.dilations);
  }

  template <class Settings>
  Settings settings_of(const FusedAttention& attention) {
    Settings settings;
    settings.set_attn_scale(static_cast<float>(attention.scale));
    if (attention.tensors.contains(Role::bias)) settings.set_bias(input(attention.tensors.at(Role::bias)));
    if (attention.causal) {
      settings.set_diagonal_band_right_bound(0).set_diagonal_alignment(
          attention.causal == FusedAttention::Corner::top_left ? frontend::DiagonalAlignment_t::TOP_LEFT
                                                               : frontend::DiagonalAlignment_t::BOTTOM_RIGHT);
    }
    return settings;
  }

  template <std::size_t count>
  std::array<TensorHandle, count> inputs(const std::array<Piece, count>& pieces) {
    std::array<TensorHandle, count> tensors;
    for (std::size_t index = 0; index < count; ++index) tensors[index] = input(pieces[index]);
    return tensors;
  }

  TensorHandle input(const Piece& piece) {
    Tensor_attributes attributes;
    return graph_.tensor(describe(attributes, piece));
  }

  void output(const TensorHandle& tensor, const Piece& piece) { describe(*tensor, piece).set_output(true); }

  /// Each tensor states its type. cuDNN would otherwise read a float32 bias as the graph's 16 bits.
  Tensor_attributes& describe(Tensor_attributes& attributes, const Piece& piece) {
    places.push_back(piece.place);
    return attributes.set_uid(std::ssize(places))
        .set_data_type(frontend_type(piece.operand.element))
        .set_dim(piece.operand.shape)
        .set_stride(piece.operand.strides);
  }

  frontend::graph::Graph& graph_;
};

}  // namespace

std::vector<Place> describe_core(const Call& core, frontend::graph::Graph& graph) {
  GraphWriter writer{graph, core.output.element};
  attention_of(core) != nullptr ? writer.add(FusedAttention{core}) : writer.add(DirectConvolution{core});
  return std::move(writer.places);
}

}  // namespace troupe::kernels::cuda
