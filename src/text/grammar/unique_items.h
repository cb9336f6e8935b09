#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/value_scanner.h"

namespace isoline::grammar {

// Keeps the items of JSON arrays apart, which no grammar can. An object counts as an array of its
// keys. It reads the same bytes as a matcher, and is copied to try out what may follow them.
class UniqueItems {
 public:
  // Returns false if the byte completes an item that its array already has.
  bool read(char byte);
  // The byte just read has opened such an array.
  void open_array(bool is_object);

  size_t depth() const { return arrays_.size(); }
  bool in_array() const { return !arrays_.empty(); }
  // Whether an item is due, or has begun, that does not differ from all the earlier ones yet.
  bool may_repeat() const;
  // Of the outermost array, without white space.
  std::string_view item() const;

  // Makes later copies cheap. The copies that there are must not be used again.
  void settle();

 private:
  struct Items;

  struct Array {
    std::shared_ptr<Items> settled;
    bool is_object;
    std::vector<std::string> recent;
    std::string item;
    text::ValueScanner scanner;
    bool is_due = is_object;

    bool holds(const std::string& text) const;
    bool end_item();
  };

  std::vector<Array> arrays_;  // Those that are open, from the outermost.
};

}  // namespace isoline::grammar
