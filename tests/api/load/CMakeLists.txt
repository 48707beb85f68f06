troupe_test(load CONCURRENCY LIBRARIES troupe_serve troupe_train)
if(TROUPE_SANITIZER)  # Run by hand, it makes all 100,000.
  set_tests_properties(load PROPERTIES ENVIRONMENT REQUEST_COUNT=10000)
endif()
