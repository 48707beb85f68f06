// cuBLASLt, with algorithms that need all the alignment and workspace that the search allowed them.
#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "base/elements.h"
#include "cuda_double/machine.h"
#include "cuda_double/numbers.h"

using namespace troupe::cuda_double;
using troupe::ElementType;

struct cublasLtContext {
  int gpu = 0;
  std::shared_ptr<std::byte> memory;
};

namespace {

struct Matrices {
  ElementType element = ElementType::float32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t leading = 0;
  std::int32_t batch = 1;
  std::int64_t batch_stride = 0;

  std::size_t bytes() const {
    return ((batch - 1) * batch_stride + (columns - 1) * leading + rows) * byte_width(element);
  }
};

struct Product {
  bool is_double = false;
  bool is_tf32 = false;
  bool is_integer = false;
  std::int32_t a_operation = CUBLAS_OP_N;
  std::int32_t b_operation = CUBLAS_OP_N;
  std::uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;

  bool has(cublasLtEpilogue_t part) const { return (epilogue & part) != 0; }

  double activate(double x) const {
    if (has(CUBLASLT_EPILOGUE_RELU)) return std::max(x, 0.0);
    if (!has(CUBLASLT_EPILOGUE_GELU)) return x;
    // A GPU's tanh instruction has about as many bits as TF32.
    return x / 2 *
           (1 + round_to_tf32(std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))));
  }
};

struct Preference {
  std::uint64_t workspace = 0;
  std::uint32_t a_alignment = 256;
  std::uint32_t b_alignment = 256;
  std::uint32_t c_alignment = 256;
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
};

struct Algorithm {
  std::size_t kernel = 0;
  Preference needs;
  std::size_t bias_alignment = 0;
};

// The handles point to opaque blocks of NVIDIA's size, in whose place the double has its own types.
Matrices& inside(cublasLtMatrixLayout_t handle) { return *reinterpret_cast<Matrices*>(handle); }
Product& inside(cublasLtMatmulDesc_t handle) { return *reinterpret_cast<Product*>(handle); }
Preference& inside(cublasLtMatmulPreference_t handle) { return *reinterpret_cast<Preference*>(handle); }

cublasStatus_t serve_cublas(const auto& body) { return Machine::serve(CUBLAS_STATUS_INVALID_VALUE, body); }

template <class Handle, class Object>
cublasStatus_t create_descriptor(Handle* handle, const Object& object) {
  return serve_cublas([&](Machine& machine) {
    *handle = reinterpret_cast<Handle>(machine.create("cuBLASLt descriptor", object));
  });
}

cublasStatus_t destroy_descriptor(auto handle) {
  return serve_cublas([&](Machine& machine) { machine.destroy("cuBLASLt descriptor", &inside(handle)); });
}

/// The value given for an attribute, which is read into the field for that attribute.
struct Setting {
  int attribute;
  const void* value;
  std::size_t bytes;

  template <class Field>
  bool fills(int which, Field& field) const {
    if (attribute != which) return false;
    require(bytes == sizeof(Field), "an attribute of cuBLASLt has another size");
    std::memcpy(&field, value, bytes);
    return true;
  }
};

void check_shapes(const Product& product, const Matrices& a, const Matrices& b, const Matrices& d) {
  for (const Matrices* matrices : {&a, &b, &d}) {
    require(matrices->rows > 0 && matrices->columns > 0 && matrices->leading >= matrices->rows &&
                matrices->batch_stride >= 0,
            "a matrix is empty, or its columns overlap");
    require(matrices->batch == d.batch, "the matrices differ in batch");
  }
  const bool widens = (byte_width(a.element) == 2 && d.element == ElementType::float32) ||
                      (a.element == ElementType::int8 && d.element == ElementType::int32);
  require(a.element == b.element && (a.element == d.element || widens), "cuBLASLt lacks that mix of types");
  require(!product.is_tf32 || a.element == ElementType::float32, "TF32 is for float32");
  require(product.is_double == (d.element == ElementType::float64) &&
              product.is_integer == (d.element == ElementType::int32),
          "the compute type does not suit the data");
  require(d.batch == 1 || d.batch_stride >= d.leading * d.columns, "the outputs of a batch overlap");
  const bool a_turned = product.a_operation == CUBLAS_OP_T;
  const bool b_turned = product.b_operation == CUBLAS_OP_T;
  require(!product.is_integer || (a_turned && !b_turned && product.epilogue == CUBLASLT_EPILOGUE_DEFAULT &&
                                  (a.leading | b.leading | a.rows | d.rows) % 4 == 0),
          "a product of integers is TN, in multiples of 4, and has no epilogue");
  require((a_turned ? a.columns : a.rows) == d.rows && (b_turned ? b.rows : b.columns) == d.columns &&
              (a_turned ? a.rows : a.columns) == (b_turned ? b.columns : b.rows),
          "the sizes of a matrix product disagree");
}

/// One matrix of a batch, as dense lines that are its columns or else its rows.
std::vector<double> read_lines(const Matrices& matrices, const void* data, std::int64_t batch,
                               bool are_columns, bool is_tf32) {
  const Numbers numbers{matrices.element, data, is_tf32};
  std::vector<double> lines(matrices.rows * matrices.columns);
  for (std::int64_t column = 0; column < matrices.columns; ++column) {
    for (std::int64_t row = 0; row < matrices.rows; ++row) {
      lines[are_columns ? column * matrices.rows + row : row * matrices.columns + column] =
          numbers.get(batch * matrices.batch_stride + column * matrices.leading + row);
    }
  }
  return lines;
}

struct Multiplication {
  Product product;
  Matrices a, b, d;
  const void *a_data, *b_data, *c_data, *d_data;
  double alpha, beta;

  void operator()() const {
    const Numbers output{d.element, d_data};
    const std::int64_t depth = a.rows * a.columns / d.rows;
    for (std::int64_t batch = 0; batch < d.batch; ++batch) {
      const std::vector<double> rows =
          read_lines(a, a_data, batch, product.a_operation == CUBLAS_OP_T, product.is_tf32);
      const std::vector<double> columns =
          read_lines(b, b_data, batch, product.b_operation == CUBLAS_OP_N, product.is_tf32);
      for (std::int64_t column = 0; column < d.columns; ++column) {
        for (std::int64_t row = 0; row < d.rows; ++row) {
          const std::int64_t index = batch * d.batch_stride + column * d.leading + row;
          const double* start = &rows[row * depth];
          double value = alpha * std::inner_product(start, start + depth, &columns[column * depth], 0.0);
          if (beta != 0) value += beta * Numbers{d.element, c_data}.get(index);
          if (product.has(CUBLASLT_EPILOGUE_BIAS)) value += Numbers{d.element, product.bias}.get(row);
          output.set(index, product.activate(value));
        }
      }
    }
  }
};

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return Machine::last_rejection.c_str(); }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
  return serve_cublas([&](Machine& machine) {
    machine.may_synchronize("starting cuBLASLt");
    *lightHandle =
        machine.create("cuBLASLt handle", cublasLtContext{machine.current(), machine.take_library_memory()});
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
  return serve_cublas([&](Machine& machine) {
    machine.settle(lightHandle->gpu, "stopping cuBLASLt");
    machine.destroy("cuBLASLt handle", lightHandle);
  });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
  static const std::map<cudaDataType, ElementType> elements{
      {CUDA_R_16F, ElementType::float16}, {CUDA_R_16BF, ElementType::bfloat16},
      {CUDA_R_32F, ElementType::float32}, {CUDA_R_64F, ElementType::float64},
      {CUDA_R_8I, ElementType::int8},     {CUDA_R_32I, ElementType::int32}};
  return create_descriptor(
      matLayout, Matrices{elements.at(type), static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType) {
  const bool is_double = computeType == CUBLAS_COMPUTE_64F && scaleType == CUDA_R_64F;
  const bool is_tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32;
  const bool is_float = (computeType == CUBLAS_COMPUTE_32F || is_tf32) && scaleType == CUDA_R_32F;
  const bool is_integer = computeType == CUBLAS_COMPUTE_32I && scaleType == CUDA_R_32I;
  if (!is_double && !is_float && !is_integer) return CUBLAS_STATUS_NOT_SUPPORTED;
  return create_descriptor(matmulDesc, Product{is_double, is_tf32, is_integer});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) {
  return create_descriptor(pref, Preference{});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return destroy_descriptor(matLayout);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return destroy_descriptor(matmulDesc);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return destroy_descriptor(pref);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr, const void* buf,
                                                size_t sizeInBytes) {
  return serve_cublas([&, setting = Setting{attr, buf, sizeInBytes}](Machine& /*machine*/) {
    require(setting.fills(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, inside(matLayout).batch) ||
                setting.fills(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, inside(matLayout).batch_stride),
            "the double lacks that attribute of a layout");
  });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void* buf,
                                              size_t sizeInBytes) {
  return serve_cublas([&, setting = Setting{attr, buf, sizeInBytes}](Machine& /*machine*/) {
    Product& product = inside(matmulDesc);
    require(setting.fills(CUBLASLT_MATMUL_DESC_TRANSA, product.a_operation) ||
                setting.fills(CUBLASLT_MATMUL_DESC_TRANSB, product.b_operation) ||
                setting.fills(CUBLASLT_MATMUL_DESC_EPILOGUE, product.epilogue) ||
                setting.fills(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias),
            "the double lacks that attribute of a product");
  });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void* buf, size_t sizeInBytes) {
  return serve_cublas([&, setting = Setting{attr, buf, sizeInBytes}](Machine& /*machine*/) {
    Preference& preference = inside(pref);
    require(setting.fills(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, preference.workspace) ||
                setting.fills(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, preference.a_alignment) ||
                setting.fills(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, preference.b_alignment) ||
                setting.fills(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, preference.c_alignment) ||
                setting.fills(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, preference.reductions),
            "the double lacks that preference");
  });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t /*Cdesc*/, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int /*requestedAlgoCount*/,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int* returnAlgoCount) {
  return serve_cublas([&](Machine& machine) {
    const Product& product = inside(operationDesc);
    require(lightHandle->gpu == machine.current(), "the cuBLASLt handle is not of the current GPU");
    check_shapes(product, inside(Adesc), inside(Bdesc), inside(Ddesc));
    *returnAlgoCount = 0;
    if (machine.options().libraries_decline) return CUBLAS_STATUS_NOT_SUPPORTED;
    // Not every type has every epilogue, and a search can also succeed with no result.
    if (product.is_double && product.epilogue != CUBLASLT_EPILOGUE_DEFAULT) return CUBLAS_STATUS_SUCCESS;

    const std::size_t bias_alignment =
        1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(product.bias) | 256U);
    const Algorithm algorithm{machine.draw(SIZE_MAX), inside(preference), bias_alignment};
    heuristicResultsArray[0] = {.workspaceSize = algorithm.needs.workspace};
    std::memcpy(heuristicResultsArray[0].algo.data, &algorithm, sizeof algorithm);
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void* alpha, const void* A, cublasLtMatrixLayout_t Adesc, const void* B,
                              cublasLtMatrixLayout_t Bdesc, const void* beta, const void* C,
                              cublasLtMatrixLayout_t Cdesc, void* D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t* algo, void* workspace, size_t workspaceSizeInBytes,
                              cudaStream_t stream) {
  return Machine::serve(CUBLAS_STATUS_EXECUTION_FAILED, [&](Machine& machine) {
    const Matrices& d = inside(Ddesc);
    const Multiplication work{inside(computeDesc),
                              inside(Adesc),
                              inside(Bdesc),
                              d,
                              A,
                              B,
                              C,
                              D,
                              read_factor(d.element, alpha),
                              read_factor(d.element, beta)};
    Algorithm algorithm;
    std::memcpy(static_cast<void*>(&algorithm), algo->data, sizeof algorithm);

    machine.require_current(stream);
    require(lightHandle->gpu == stream->gpu, "the cuBLASLt handle is not of the current GPU");
    require(Cdesc == Ddesc, "the double takes one layout for the addend and the output");
    require(workspaceSizeInBytes >= algorithm.needs.workspace,
            "the workspace is too small for the algorithm");
    check_shapes(work.product, work.a, work.b, d);
    std::vector<Region> operands{{D, d.bytes(), 256},
                                 {workspace, workspaceSizeInBytes, 256},
                                 {A, work.a.bytes(), algorithm.needs.a_alignment},
                                 {B, work.b.bytes(), algorithm.needs.b_alignment}};
    if (C != D) operands.push_back({C, d.bytes(), algorithm.needs.c_alignment});
    if (work.product.has(CUBLASLT_EPILOGUE_BIAS)) {
      operands.push_back({work.product.bias, d.rows * byte_width(d.element), algorithm.bias_alignment});
    }
    const auto is_ragged = [](const Matrices& matrices, std::uint32_t alignment) {
      return matrices.rows % 8 != 0 || matrices.leading % 8 != 0 || alignment < 16;
    };
    const bool is_slow = byte_width(work.a.element) == 2 &&
                         (is_ragged(work.a, algorithm.needs.a_alignment) ||
                          is_ragged(work.b, algorithm.needs.b_alignment) || is_ragged(d, 256));
    machine.launch(stream, Call::matmul, algorithm.kernel, operands, [&machine, is_slow, work] {
      if (is_slow) ++machine.counts[Call::slow_matmul];
      work();
    });
  });
}
