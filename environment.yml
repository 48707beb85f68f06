# Builds troupe without root:
#   conda env create -f environment.yml && conda activate troupe
#   cmake --preset release && cmake --build --preset release && cmake --install build/release --prefix "$CONDA_PREFIX"
# To run across machines, load the cluster's MPI first, or add openmpi here.
# For GPUs, load the cluster's CUDA Toolkit, cuDNN and NCCL first, or add cuda-toolkit, cudnn and nccl here.
name: troupe
channels: [conda-forge, nodefaults]
dependencies:
  - cxx-compiler
  - c-compiler
  - cmake>=3.25
  - ninja
  - ccache
  - mold
  - cereal
  - cli11
  - fmt
  - libboost-devel
  - libhwy
  - libonnx
  - libprotobuf
  - libzip
  - nlohmann_json
  - onednn=*=omp*
  - spdlog
  - zlib
  # For the tests and benchmarks.
  - benchmark
  - dlpack
  - gmock
  - gtest
