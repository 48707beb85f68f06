# Each example is a test too. Those that read ONNX files get the ones that train_gpt has written.
set(work ${CMAKE_CURRENT_BINARY_DIR})
set(text ${PROJECT_SOURCE_DIR}/LICENSE)

# troupe_example(SOURCE EXPECTED_OUTPUT [argument...])
function(troupe_example source expected)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE troupe::troupe)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)  # The work is the library's.
  add_test(NAME example_${name} COMMAND ${name} ${ARGN})
  set_tests_properties(example_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

troupe_example(custom_stages.cpp "float32\\[2, 2\\] on cpu {6, 8, 10, 14}\n2 calls, 6 rows")
troupe_example(custom_schedule.cpp "Schedule custom.*loss 0\\.00")
troupe_example(resume.cpp "Killed in step 24.*Resumed at step 20, on three. The losses equal" ${work}/checkpoints)
troupe_example(train_gpt.cpp "step 20: loss [23]\\..*Saved" ${text} ${work} 20)
troupe_example(serve_onnx.cpp "100 requests gave float32\\[1, 16, 256\\]" ${work}/gpt.onnx)
troupe_example(chain_models.cpp "device 1 starts at head/.*float32\\[1, 5, 256\\]" ${work}/body.onnx ${work}/head.onnx)
troupe_example(finetune_onnx.cpp "step 5: loss [23]\\..*Saved" ${work}/gpt.onnx ${text} ${work}/tuned.onnx)
set_tests_properties(example_train_gpt PROPERTIES FIXTURES_SETUP gpt)
set_tests_properties(example_serve_onnx example_chain_models example_finetune_onnx PROPERTIES FIXTURES_REQUIRED gpt)

# tests/ranks/mpi runs it under mpirun.
add_executable(across_ranks across_ranks.cpp)
target_link_libraries(across_ranks PRIVATE troupe::troupe)
target_compile_options(across_ranks PRIVATE -Og)

if(TROUPE_CUDA_KERNELS)
  troupe_example(cuda_stage.cu "{0, 0\\.25, 1}")
  set_tests_properties(example_cuda_stage PROPERTIES SKIP_REGULAR_EXPRESSION "there is no cuda:0")
endif()
