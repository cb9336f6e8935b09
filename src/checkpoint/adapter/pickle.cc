#include "checkpoint/adapter/pickle.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "base/error.h"

namespace isoline::checkpoint {
namespace {

constexpr size_t kMaxObjects = 4'000'000;
// A tensor that is recalled takes a few bytes of the pickle, and kilobytes once it is read.
constexpr size_t kMaxTensors = 200'000;
constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxDimensions = 8;

struct Object {
  enum class Kind : uint8_t {
    kOther,
    kInteger,
    kText,
    kTuple,
    kDictionary,
    kName,
    kStorage,
    kTensor
  };

  Kind kind;
  int64_t integer = 0;
  std::string_view text;
  std::vector<Object*> items;  // Of a dictionary, keys and values in turn.
};
using enum Object::Kind;

std::optional<DType> storage_type(std::string_view name) {
  if (name == "torch\nFloatStorage") return DType::kF32;
  if (name == "torch\nHalfStorage") return DType::kF16;
  return name == "torch\nBFloat16Storage" ? std::optional(DType::kBf16) : std::nullopt;
}

constexpr std::string_view kDictionaryName = "collections\nOrderedDict";
constexpr std::string_view kTensorName = "torch._utils\n_rebuild_tensor_v2";
constexpr std::string_view kParameterName = "torch._utils\n_rebuild_parameter";

[[noreturn]] void malformed() { fail("its pickle is not a dictionary of tensors"); }

const Object& expect(const Object* object, Object::Kind kind, size_t least_items = 0) {
  if (object->kind != kind || object->items.size() < least_items) malformed();
  return *object;
}

// The opcodes are those of protocol 2, which torch.save writes.
class Reader {
 public:
  explicit Reader(std::string_view pickle) : rest_(pickle) {}

  const Object& run() {
    for (char opcode = take(1)[0]; opcode != '.'; opcode = take(1)[0]) {
      if (stack_.size() + marks_.size() + memo_.size() > kMaxObjects) malformed();
      if (!read_value(opcode)) combine(opcode);
    }
    return *pop();
  }

 private:
  bool read_value(char opcode) {
    switch (opcode) {
      case 'K': push({kInteger, number<uint8_t>()}); break;
      case 'M': push({kInteger, number<uint16_t>()}); break;
      case 'J': push({kInteger, number<int32_t>()}); break;
      case '\x8a': push({kInteger, long_number()}); break;
      case 'X': push({kText, 0, take(number<uint32_t>())}); break;
      case 'c': push({kName, 0, name()}); break;
      case '}': push({kDictionary}); break;
      case ')': push({kTuple}); break;
      case 'N':
      case '\x88':
      case '\x89': push({kOther}); break;
      default: return false;
    }
    return true;
  }

  void combine(char opcode) {
    switch (opcode) {
      case '\x80': take(1); break;
      case '(': marks_.push_back(stack_.size()); break;
      case 'q': memo_[number<uint8_t>()] = top(); break;
      case 'r': memo_[number<uint32_t>()] = top(); break;
      case 'h': recall(number<uint8_t>()); break;
      case 'j': recall(number<uint32_t>()); break;
      case 't': push({.kind = kTuple, .items = pop_to_mark()}); break;
      case '\x85':
      case '\x86':
      case '\x87': push({.kind = kTuple, .items = pop_last(opcode - '\x84')}); break;
      case 's': add_members(pop_last(2)); break;
      case 'u': add_members(pop_to_mark()); break;
      case 'Q': push({.kind = kStorage, .items = {pop()}}); break;
      case 'R': build(pop_last(2)); break;
      case 'b': pop(); break;  // A state dictionary's `_metadata`.
      default:
        fail("its pickle holds more than tensors: opcode 0x{:02x}", static_cast<uint8_t>(opcode));
    }
  }

  void build(const std::vector<Object*>& call) {
    const std::string_view function = expect(call[0], kName).text;
    if (function == kDictionaryName && expect(call[1], kTuple).items.empty())
      return push({kDictionary});
    if (function == kTensorName) return push({.kind = kTensor, .items = {call[1]}});
    if (function != kParameterName) malformed();
    stack_.push_back(expect(call[1], kTuple, 1).items[0]);
  }

  void add_members(const std::vector<Object*>& members) {
    if (top()->kind != kDictionary || members.size() % 2 != 0) malformed();
    top()->items.insert(top()->items.end(), members.begin(), members.end());
  }

  std::string_view name() {
    const std::string_view both = take(rest_.find('\n', rest_.find('\n') + 1));
    take(1);
    if (both != kDictionaryName && both != kTensorName && both != kParameterName &&
        !storage_type(both)) {
      std::string shown(both.substr(0, 100));
      std::ranges::replace(shown, '\n', '.');
      fail("its pickle names {}, and only tensors of floats are read", shown);
    }
    return both;
  }

  std::string_view take(size_t bytes) {
    if (bytes > rest_.size()) fail("its pickle is cut short");
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  template <typename T>
  T number() {
    T value{};
    const std::string_view bytes = take(sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  int64_t long_number() {
    const std::string_view bytes = take(number<uint8_t>());
    if (bytes.size() > sizeof(int64_t) ||
        (!bytes.empty() && static_cast<uint8_t>(bytes.back()) >= 0x80))
      malformed();
    int64_t value = 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  void push(Object object) {
    if (objects_.size() == kMaxObjects) malformed();
    stack_.push_back(&objects_.emplace_back(std::move(object)));
  }

  void recall(uint32_t key) {
    if (!memo_.contains(key)) malformed();
    stack_.push_back(memo_[key]);
  }

  Object* top() {
    if (stack_.empty()) malformed();
    return stack_.back();
  }

  Object* pop() { return pop_last(1)[0]; }

  std::vector<Object*> pop_last(size_t count) {
    if (count > stack_.size()) malformed();
    std::vector<Object*> last(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return last;
  }

  std::vector<Object*> pop_to_mark() {
    if (marks_.empty()) malformed();
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop_last(stack_.size() - mark);
  }

  std::string_view rest_;
  std::deque<Object> objects_;
  std::vector<Object*> stack_;
  std::vector<size_t> marks_;
  std::map<uint32_t, Object*> memo_;
};

size_t count_of(const Object* object) {
  if (expect(object, kInteger).integer < 0) malformed();
  return object->integer;
}

Shape counts_of(const Object* tuple) {
  if (expect(tuple, kTuple).items.size() > kMaxDimensions) malformed();
  Shape counts;
  for (const Object* item : tuple->items) counts.push_back(count_of(item));
  return counts;
}

std::string text_of(const Object* object) {
  if (expect(object, kText).text.size() > kMaxNameBytes) malformed();
  return std::string(object->text);
}

}  // namespace

std::map<std::string, PickledTensor> read_pickled_tensors(std::string_view pickle) {
  Reader reader(pickle);
  const std::vector<Object*>& members = expect(&reader.run(), kDictionary).items;
  if (members.size() > 2 * kMaxTensors) fail("its pickle has over {} tensors", kMaxTensors);
  std::map<std::string, PickledTensor> tensors;
  for (size_t i = 0; i < members.size(); i += 2) {
    // (storage, offset, shape, strides, ...), where a storage is ("storage", type, key, ...).
    const std::vector<Object*>& view =
        expect(expect(members[i + 1], kTensor).items[0], kTuple, 4).items;
    const std::vector<Object*>& storage =
        expect(expect(view[0], kStorage).items[0], kTuple, 3).items;
    const std::optional<DType> dtype = storage_type(expect(storage[1], kName).text);
    PickledTensor& tensor = tensors[text_of(members[i])];
    tensor.storage = text_of(storage[2]);
    tensor.offset = count_of(view[1]);
    tensor.shape = counts_of(view[2]);
    tensor.strides = counts_of(view[3]);
    if (!dtype || tensor.shape.size() != tensor.strides.size()) malformed();
    tensor.dtype = *dtype;
  }
  return tensors;
}

}  // namespace isoline::checkpoint
