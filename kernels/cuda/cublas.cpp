// cuBLASLt's matrices lie by columns, so it computes the transpose: output' = right' left'. Its A is
// therefore the right input, and its bias, with one value for each of its rows, is the usual one.
#include <cublasLt.h>

#include "base/elements.h"
#include "base/errors.h"
#include "kernels/cuda/vendor.h"
#include "memory/cuda/runtime.h"

namespace troupe::kernels::cuda {
namespace {

using memory::cuda::Owned;
using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

void check_cublas(cublasStatus_t status, std::string_view action = "describe a matrix product") {
  // Among them is a launch on a GPU that has crashed.
  if (status == CUBLAS_STATUS_EXECUTION_FAILED)
    lose_device("cuBLASLt could not {}: {}", action, cublasLtGetStatusString(status));
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("cuBLASLt could not {}: {}", action, cublasLtGetStatusString(status));
}

// Each attribute has a size of its own, so callers name the type that cublasLt.h gives it.

template <class Value>
void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute, Value value) {
  check_cublas(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value));
}

template <class Value>
void set(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t attribute, Value value) {
  check_cublas(cublasLtMatmulDescSetAttribute(product, attribute, &value, sizeof value));
}

template <class Value>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
  check_cublas(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
}

cudaDataType cublas_type(ElementType element) {
  switch (element) {
    case ElementType::float16: return CUDA_R_16F;
    case ElementType::bfloat16: return CUDA_R_16BF;
    case ElementType::float64: return CUDA_R_64F;
    case ElementType::int8: return CUDA_R_8I;
    case ElementType::int32: return CUDA_R_32I;
    default: return CUDA_R_32F;
  }
}

MatrixLayout describe_matrices(const Operand& matrices) {
  const auto [by_rows, leading] = order_of(matrices).value();
  cublasLtMatrixLayout_t layout = nullptr;
  check_cublas(cublasLtMatrixLayoutCreate(&layout, cublas_type(matrices.element),
                                          matrices.shape[by_rows ? 2 : 1], matrices.shape[by_rows ? 1 : 2],
                                          leading));
  MatrixLayout owner{layout};
  if (matrices.shape[0] > 1) {
    set<std::int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, matrices.shape[0]);
    set<std::int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrices.strides[0]);
  }
  return owner;
}

cublasOperation_t operation_for(const Operand& matrices) {
  return order_of(matrices).value().by_rows ? CUBLAS_OP_N : CUBLAS_OP_T;
}

std::uint32_t alignment_of(const Operand& operand) {
  return operand.is_aligned ? vector_alignment : byte_width(operand.element);
}

/// CUBLAS_COMPUTE_32F never rounds float32 inputs to TF32.
cublasComputeType_t compute_type(const Call& call) {
  const ElementType element = call.inputs[0].element;
  if (element == ElementType::float64) return CUBLAS_COMPUTE_64F;
  if (element == ElementType::int8) return CUBLAS_COMPUTE_32I;
  return element == ElementType::float32 && call.allows_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                             : CUBLAS_COMPUTE_32F;
}

/// cuBLASLt takes its factors by address: in the output's type, but as floats for 16 bits.
const void* one_or_zero(bool is_one, ElementType element) {
  static constexpr float floats[] = {0, 1};
  static constexpr double doubles[] = {0, 1};
  static constexpr std::int32_t integers[] = {0, 1};
  if (element == ElementType::float64) return &doubles[is_one ? 1 : 0];
  if (element == ElementType::int32) return &integers[is_one ? 1 : 0];
  return &floats[is_one ? 1 : 0];
}

cublasLtEpilogue_t epilogue_for(const Activation& activation, bool has_bias) {
  if (!activation) return has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  if (activation == UnaryFunction::relu)
    return has_bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  return has_bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
}

class CublasProduct final : public Kernel {
 public:
  CublasProduct(cublasLtHandle_t handle, cudaStream_t stream, const LibraryCall& library_call)
      : handle_(handle),
        stream_(stream),
        element_(library_call.core.call.output.element),
        accumulates_(library_call.accumulates),
        has_bias_(library_call.core.inputs.size() > 2 && !accumulates_),
        workspace_(library_call.library_workspace),
        left_(describe_matrices(library_call.core.call.inputs[0])),
        right_(describe_matrices(library_call.core.call.inputs[1])),
        output_(describe_matrices(Operand::dense(library_call.core.call.output))) {
    const Call& core = library_call.core.call;
    cublasLtMatmulDesc_t product = nullptr;
    check_cublas(cublasLtMatmulDescCreate(&product, compute_type(core),
                                          byte_width(element_) == 2 ? CUDA_R_32F : cublas_type(element_)));
    product_.reset(product);
    set<std::int32_t>(product, CUBLASLT_MATMUL_DESC_TRANSA, operation_for(core.inputs[1]));
    set<std::int32_t>(product, CUBLASLT_MATMUL_DESC_TRANSB, operation_for(core.inputs[0]));
    set<std::uint32_t>(product, CUBLASLT_MATMUL_DESC_EPILOGUE,
                       epilogue_for(std::get<MatMul>(core.primitive).activation, has_bias_));
    // The search reads the bias's alignment from its address.
    if (has_bias_) set<std::uintptr_t>(product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, vector_alignment);
  }

  /// Asks the heuristics, and times nothing, so that every run makes the same choice.
  bool choose_algorithm(const Call& call) {
    cublasLtMatmulPreference_t preference = nullptr;
    check_cublas(cublasLtMatmulPreferenceCreate(&preference));
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner{preference};
    set<std::uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_.count());
    set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(call.inputs[1]));
    set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(call.inputs[0]));
    set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, vector_alignment);
    // The other schemes round each split of a deep product to the output's type.
    set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                       CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);

    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, product_.get(), right_.get(), left_.get(), output_.get(),
                                       output_.get(), preference, 1, &best, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    check_cublas(status, "choose an algorithm");
    algorithm_ = best.algo;
    return found > 0 && best.state == CUBLAS_STATUS_SUCCESS;
  }

  void launch(const Arguments& arguments) const override {
    if (has_bias_) set<const void*>(product_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, arguments.inputs[2]);
    const bool has_addend = accumulates_ && arguments.inputs.size() > 2;
    check_cublas(
        cublasLtMatmul(handle_, product_.get(), one_or_zero(true, element_), arguments.inputs[1],
                       right_.get(), arguments.inputs[0], left_.get(), one_or_zero(accumulates_, element_),
                       has_addend ? arguments.inputs[2] : arguments.output, output_.get(), arguments.output,
                       output_.get(), &algorithm_, arguments.workspace, workspace_.count(), stream_),
        "multiply matrices");
  }

 private:
  cublasLtHandle_t handle_;
  cudaStream_t stream_;
  ElementType element_;
  bool accumulates_;
  bool has_bias_;
  Bytes workspace_;
  MatrixLayout left_;
  MatrixLayout right_;
  MatrixLayout output_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> product_;
  cublasLtMatmulAlgo_t algorithm_{};
};

class Cublas final : public Vendor {
 public:
  explicit Cublas(cudaStream_t stream) : stream_(stream) {
    cublasLtHandle_t handle = nullptr;
    check_cublas(cublasLtCreate(&handle), "start");
    handle_.reset(handle);
  }

  std::unique_ptr<Kernel> prepare(const LibraryCall& library_call) override {
    auto product = std::make_unique<CublasProduct>(handle_.get(), stream_, library_call);
    if (!product->choose_algorithm(library_call.core.call)) return nullptr;
    return product;
  }

 private:
  cudaStream_t stream_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
};

}  // namespace

std::unique_ptr<Vendor> open_cublas(cudaStream_t stream) { return std::make_unique<Cublas>(stream); }

}  // namespace troupe::kernels::cuda
