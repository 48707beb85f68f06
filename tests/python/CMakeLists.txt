if(NOT TROUPE_PYTHON)
  return()
endif()
find_package(Python COMPONENTS Interpreter REQUIRED)

# The tests import the package as it is installed.
set(site ${CMAKE_CURRENT_BINARY_DIR}/site)
add_test(NAME python_package COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component python --prefix ${site})
set_tests_properties(python_package PROPERTIES FIXTURES_SETUP python)
add_test(NAME python COMMAND Python::Interpreter -m pytest --quiet WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(python PROPERTIES FIXTURES_REQUIRED python ENVIRONMENT PYTHONPATH=${site} COST 1000)
