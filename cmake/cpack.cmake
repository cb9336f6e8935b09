# Read by CPack.
set(SHLIBDEPS_EXECUTABLE ${CMAKE_CURRENT_LIST_DIR}/../packaging/shlibdeps)
