#include "checkpoint/ledger.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace isoline::checkpoint {

const StoredTensor* Ledger::find(std::string_view name) const {
  const auto found = unclaimed_.find(name);
  return found == unclaimed_.end() ? nullptr : &found->second;
}

StoredTensor Ledger::take(const std::string& name) {
  auto entry = unclaimed_.extract(name);
  if (!entry) fail("{} has no tensor {}, which its config.json calls for", source_, name);
  return std::move(entry.mapped());
}

void Ledger::relist(const std::string& name, const StoredTensor& part) {
  if (!unclaimed_.emplace(name, part).second) part.reject("holds what " + name + " does too");
}

void Ledger::set_aside_all(std::string_view part, std::string_view reason) {
  std::erase_if(unclaimed_, [&](const auto& entry) {
    return has_dotted_part(entry.first, part) && set_aside_.emplace(entry.first, reason).second;
  });
}

void Ledger::set_aside_if_zero(const std::string& name) {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) return;
  const auto is_zero = [](std::byte byte) { return byte == std::byte{0}; };
  if (tensor->file && !std::ranges::all_of(tensor->read(), is_zero)) return;
  set_aside(name, tensor->file ? "all zeros" : "presumably all zeros");
  take(name);
}

void Ledger::check_all_claimed() const {
  if (unclaimed_.empty()) return;
  const auto& [name, tensor] = *unclaimed_.begin();
  fail("{}: unexpected tensor {}{}: the model that config.json describes has no use for it",
       tensor.path, name,
       unclaimed_.size() > 1 ? fmt::format(" (and {} more)", unclaimed_.size() - 1) : "");
}

}  // namespace isoline::checkpoint
