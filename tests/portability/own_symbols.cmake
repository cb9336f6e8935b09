# Checks that OBJECT, compiled for the instruction set ISA, defines no weak symbol outside that
# set's namespace. The linker could choose such a copy for callers on a CPU that cannot run it.
cmake_minimum_required(VERSION 3.25)

execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECT}
                OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(LENGTH ${ISA} length)
set(own " _ZZ*NK?7isoline8backends3cpu${length}${ISA}")
if(NOT listing MATCHES "${own}8kKernels")
  message(FATAL_ERROR "${OBJECT} does not define the kernels of ${ISA}:\n${listing}")
endif()

string(REGEX MATCHALL " [WVu] [^\n]+" strays "${listing}")
list(FILTER strays EXCLUDE REGEX "${own}|__gxx_personality")
if(strays)
  list(JOIN strays "\n" strays)
  message(FATAL_ERROR "Weak symbols outside the namespace ${ISA}:\n${strays}")
endif()
