add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)  # Else the shared library costs inlining.
if(TROUPE_SANITIZER)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${TROUPE_SANITIZER}>)
  add_link_options(-fsanitize=${TROUPE_SANITIZER})
  # GCC warns that ThreadSanitizer does not see Asio's fences. It sees the locks around them, which is enough.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-tsan>)
else()  # Finding warnings takes time, and the plain build has all the code.
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow=local;-Wno-missing-field-initializers>"
    # GCC 12 reports these inside the standard library, on correct code.
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict;-Wno-maybe-uninitialized>")
endif()

# troupe_library(NAME [FOLDERS subfolder...] [PUBLIC library...] [PRIVATE library...])
# Makes troupe_NAME from the sources of the current folder and the named subfolders.
function(troupe_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;PUBLIC;PRIVATE")
  list(TRANSFORM arg_FOLDERS APPEND "/*.cpp")
  file(GLOB sources CONFIGURE_DEPENDS *.cpp ${arg_FOLDERS})
  add_library(troupe_${name} STATIC ${sources})
  target_include_directories(troupe_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR})
  target_link_libraries(troupe_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# troupe_test(NAME [CONCURRENCY] LIBRARIES library...)
# Makes NAME_test from the sources of the current folder. CONCURRENCY also runs it under the sanitizers.
# It finds no GPU unless LIBRARIES names another of the providers in cuda.cmake.
function(troupe_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "CONCURRENCY" "" "LIBRARIES")
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  if(NOT arg_LIBRARIES MATCHES "troupe_gpu")
    list(APPEND arg_LIBRARIES troupe_gpu_absent)
  endif()
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  target_compile_options(${name}_test PRIVATE -Og)  # The work is the library's, and this level compiles fastest.
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  if(arg_CONCURRENCY)
    set_tests_properties(${name} PROPERTIES LABELS concurrency)
    add_dependencies(concurrency_tests ${name}_test)
  endif()
endfunction()
