#pragma once

#include <dlfcn.h>

#include "base/error.h"

// Declares a member of a SharedLibrary that points to the function of the same name.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define ISOLINE_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(#name))
// NOLINTEND(bugprone-macro-parentheses)

namespace isoline::media {

// A decoder's functions. Such libraries bring in many others, so each is loaded with the first file
// that needs it, and not by every start of the program.
class SharedLibrary {
 protected:
  SharedLibrary(const char* format, const char* name)
      : name_(name), library_(::dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
    if (library_ == nullptr) reject("{} needs {}, which is not installed", format, name);
  }

  void* find(const char* name) const {
    void* function = ::dlsym(library_, name);
    if (function == nullptr) fail("{} has no {}", name_, name);
    return function;
  }

 private:
  const char* name_;
  void* library_;
};

template <typename Library>
const Library& loaded() {
  static const Library kLoaded;
  return kLoaded;
}

}  // namespace isoline::media
