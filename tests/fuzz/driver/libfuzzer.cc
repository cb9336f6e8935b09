// libFuzzer's entry points. Changed bytes seldom leave JSON valid, so most mutations of a section
// that is JSON change its tree.

#include <fstream>
#include <random>
#include <span>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "fuzz/driver/input.h"

// NOLINTBEGIN(readability-identifier-naming): the names are libFuzzer's.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace isoline::fuzz {
namespace {

std::vector<std::string> words;  // Those of -dict that have no escapes.

void collect(Json& value, std::vector<Json*>& nodes) {
  nodes.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& member : value) collect(member, nodes);
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  // Takes pieces from `donor`, which may be the same input.
  void mutate(Input& input, const Input& donor, bool crossing) {
    const auto& [donor_name, gift] = any_of(donor.sections);
    if (crossing && below(4) == 0) {
      input.sections[donor_name] = gift;
      return;
    }
    auto& [name, text] = any_of(input.sections);
    const std::string source = donor.has(name) ? donor[name] : gift;
    Json tree = Json::parse(text, nullptr, false);
    if (tree.is_structured() && below(8) != 0) {
      Json other = crossing ? Json::parse(source, nullptr, false) : tree;
      change(any_node(tree), other.is_discarded() ? tree : other, crossing);
      text = to_text(tree);
    } else if (crossing) {
      const std::string piece = source.substr(below(source.size() + 1), below(64));
      const size_t at = below(text.size() + 1);
      text.replace(at, below(2) * below(16), piece);
    } else if (below(2) == 0) {
      const std::string word = below(2) == 0 ? any_word() : std::string(any_term(text));
      const std::string_view old = any_term(text);
      text.replace(old.data() - text.data(), old.size(), word);
    } else {
      text = with_other_bytes(text);
    }
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  template <typename Range>
  auto any_of(Range& range) -> decltype(*range.begin()) {
    return *std::next(range.begin(), static_cast<ptrdiff_t>(below(range.size())));
  }

  Json& any_node(Json& tree) {
    std::vector<Json*> nodes;
    collect(tree, nodes);
    return *any_of(nodes);
  }

  // Such as a name, a number or a quoted word.
  std::string_view any_term(std::string_view text) {
    const std::vector<std::string_view> terms = split(text, " \n,.:=|()[]{}<>");
    return terms.empty() ? text : any_of(terms);
  }

  static std::string with_other_bytes(std::string text) {
    const size_t size = text.size();
    text.resize(size + 64);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
    return text;
  }

  std::string any_word() { return words.empty() ? with_other_bytes("") : any_of(words); }

  Json any_value(Json& donor) {
    static const Json kEdges = Json::parse(R"([null, true, false, "", [], {}, [[]], [{}], [null],
      0, 1, 2, -1, -2, 0.5, -0.0, 1e-7, 1e-40, 1e-320, 1e20, 1e39, -1e39, 1e308, 255, 1025, 4097,
      65537, 16777217, 2147483647, 2147483648, -2147483649, 4294967295, 4294967296,
      9223372036854775807, -9223372036854775808, 9223372036854775808, 18446744073709551615])");
    switch (below(5)) {
      case 0: return any_word();
      case 1: return below(2) == 0 ? below(9) : below(130);
      case 2: return any_node(donor);
      default: return any_of(kEdges);
    }
  }

  void change(Json& node, Json& donor, bool crossing) {
    const Json gift = any_node(donor);
    const size_t way = crossing ? 0 : below(8);
    if (way == 0 && node.is_object() && gift.is_object() && !gift.empty()) {
      const auto member = std::next(gift.begin(), static_cast<ptrdiff_t>(below(gift.size())));
      node[member.key()] = *member;
    } else if (way == 0) {
      node = gift;
    } else if (way == 1) {
      node = any_value(donor);
    } else if (way == 2 && node.is_structured() && !node.empty()) {
      node.erase(std::next(node.begin(), static_cast<ptrdiff_t>(below(node.size()))));
    } else if (node.is_object()) {
      Json value = any_value(donor);
      node[way == 3 && !node.empty() ? with_other_bytes(node.begin().key()) : any_word()] = value;
    } else if (node.is_array()) {
      node.push_back(way < 6 && !node.empty() ? Json(any_of(node)) : any_value(donor));
    } else if (node.is_string() && way < 7) {
      node = with_other_bytes(node.get<std::string>());
    } else {
      node = way == 7 && below(4) == 0 ? Json::array({node}) : any_value(donor);
    }
  }

  std::minstd_rand random_;
};

std::string_view view(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

// Zero if it cannot be done.
size_t mutate(std::string_view text, std::optional<std::string_view> other, uint8_t* out,
              size_t most, unsigned seed) {
  Input input(text);
  const Input donor(other.value_or(text));
  if (input.sections.empty() || donor.sections.empty()) return 0;
  Mutator(seed).mutate(input, donor, other.has_value());
  const std::string result = input.text();
  return result.size() > most ? 0 : result.copy(reinterpret_cast<char*>(out), most);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  log::set_threshold(log::Level::kError);
  for (const std::string_view argument : std::span(*arguments, *count)) {
    if (!argument.starts_with("-dict=")) continue;
    std::ifstream file(std::string(argument.substr(6)));
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with('"') && line.find('\\') == std::string::npos)
        words.push_back(line.substr(1, line.size() - 2));
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    run(Input(view(data, size)));
  } catch (const Error&) {
    return 0;
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  const size_t changed = seed % 32 == 0 ? 0 : mutate(view(data, size), {}, data, most, seed);
  return changed != 0 ? changed : LLVMFuzzerMutate(data, size, most);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* data, size_t size, const uint8_t* other,
                                            size_t other_size, uint8_t* out, size_t most,
                                            unsigned seed) {
  return mutate(view(data, size), view(other, other_size), out, most, seed);
}

#pragma GCC visibility pop

}  // namespace isoline::fuzz
// NOLINTEND(readability-identifier-naming)
