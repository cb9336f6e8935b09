#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <vector>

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
  SharedLibrary(const char* format, std::initializer_list<const char*> names) : format_(format) {
    for (const char* name : names) {
      libraries_.push_back(::dlopen(name, RTLD_NOW | RTLD_LOCAL));
      if (libraries_.back() == nullptr) reject("{} needs {}, which is not installed", format, name);
    }
  }

  // Each library also gives the functions of those that it needs.
  void* find(const char* name) const {
    for (void* library : libraries_) {
      if (void* function = ::dlsym(library, name)) return function;
    }
    fail("the libraries for {} have no {}", format_, name);
  }

 private:
  const char* format_;
  std::vector<void*> libraries_;
};

template <typename Library>
const Library& loaded() {
  static const Library kLoaded;
  return kLoaded;
}

}  // namespace isoline::media
