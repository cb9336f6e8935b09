#include "checkpoint/adapter/pickle.h"

#include <gmock/gmock.h>

#include "support/errors.h"
#include "support/numbers.h"

namespace isoline::checkpoint {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

std::string bytes_of(uint32_t number) { return {reinterpret_cast<const char*>(&number), 4}; }
std::string integer(int32_t number) { return "J" + bytes_of(number); }
std::string text(const std::string& text) {
  return "X" + bytes_of(static_cast<uint32_t>(text.size())) + text;
}

const std::string kOrderedDict = "ccollections\nOrderedDict\n)R";

// The parts of a call of _rebuild_tensor_v2, as pickles.
struct View {
  std::string type = "ctorch\nFloatStorage\n";
  std::string offset = "K\x01";
  std::string shape = "K\x02K\x03\x86";
  std::string strides = "K\x03K\x01\x86";

  std::string pickled() const {
    return "ctorch._utils\n_rebuild_tensor_v2\n((" + text("storage") + type + text("0") +
           text("cpu") + "K\x07tQ" + offset + shape + strides + "\x89" + kOrderedDict + "tR";
  }
};

std::string holding(const std::string& value) { return "\x80\x02}" + text("w") + value + "s."; }

// With both kinds of memo, a parameter, every kind of integer, and metadata.
std::string state_dictionary() {
  const View vector{"ctorch\nBFloat16Storage\n", "\x8a\x05\0\0\0\0\x01"s, "M\x01\x01\x85",
                    "(" + integer(70'000) + "t"};
  return "\x80\x02" + kOrderedDict + "(" + text("a") + View().pickled() + "q\x05r" + bytes_of(300) +
         text("b") + "ctorch._utils\n_rebuild_parameter\n" + vector.pickled() + "\x88" +
         kOrderedDict + "\x87R" + text("c") + "h\x05" + text("d") + "j" + bytes_of(300) + "u}" +
         text("_metadata") + "Nsb.";
}

std::string refusal_of(const std::string& pickle) {
  return test::error_of([&] { read_pickled_tensors(pickle); });
}

TEST(Pickle, ReadsAStateDictionary) {
  const auto matrix = FieldsAre(DType::kF32, "0", 1, Shape{2, 3}, Shape{3, 1});
  const auto vector = FieldsAre(DType::kBf16, "0", size_t{1} << 32U, Shape{257}, Shape{70'000});
  EXPECT_THAT(
      read_pickled_tensors(state_dictionary()),
      ElementsAre(Pair("a", matrix), Pair("b", vector), Pair("c", matrix), Pair("d", matrix)));
  EXPECT_THAT(read_pickled_tensors("\x80\x02}."), IsEmpty());
}

TEST(Pickle, RefusesOtherNamesAndOpcodesAndSaysWhich) {
  EXPECT_THAT(refusal_of(holding("cbuiltins\nlen\n)R")), HasSubstr("names builtins.len"));
  EXPECT_THAT(refusal_of(holding(View{.type = "ctorch\nLongStorage\n"}.pickled())),
              HasSubstr("names torch.LongStorage"));
  // All the other ways in which a pickle can name or call something.
  for (const char opcode : "io\x81\x82\x83\x84\x92\x93"s) {
    EXPECT_THAT(refusal_of(holding({opcode})),
                HasSubstr(fmt::format("opcode 0x{:02x}", static_cast<uint8_t>(opcode))));
  }
}

TEST(Pickle, RefusesWhatIsNotADictionaryOfTensors) {
  ASSERT_EQ(refusal_of(holding(View().pickled())), "(no error)");
  for (const std::string& pickle :
       {"."s, ")."s, "}t."s, "}h\x01."s, "}(Nu."s, "}NN(su."s, ")NNs."s, holding("N"),
        "}q\x01" + text("itself") + "h\x01s.", "}N" + View().pickled() + "s.",
        "}" + text(std::string(1025, 'w')) + View().pickled() + "s.",
        holding("ctorch\nFloatStorage\n)R"), holding("ctorch._utils\n_rebuild_tensor_v2\n)R"),
        holding("ctorch._utils\n_rebuild_parameter\n)R"),
        holding(View{.type = "ccollections\nOrderedDict\n"}.pickled()),
        holding(View{.offset = integer(-1)}.pickled()),
        holding(View{.offset = "\x8a\x01\xff"}.pickled()),
        holding(View{.offset = "\x8a\x09" + std::string(9, '\x01')}.pickled()),
        holding(View{.strides = "K\x01\x85"}.pickled())}) {
    EXPECT_THAT(refusal_of(pickle), HasSubstr("not a dictionary of tensors"))
        << testing::PrintToString(pickle);
  }
}

TEST(Pickle, RefusesToRecallOneTensorWithoutEnd) {
  std::string pickle = "}(" + text("w") + View().pickled() + "q\x01";
  for (int i = 0; i < 200'000; ++i) pickle += text(std::to_string(i)) + "h\x01";
  EXPECT_THAT(refusal_of(pickle + "u."), HasSubstr("over 200000 tensors"));
}

TEST(Pickle, RefusesEveryTruncation) {
  const std::string whole = state_dictionary();
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(refusal_of(whole.substr(0, size)), HasSubstr("cut short")) << size;
  }
}

TEST(Pickle, AMutationIsEitherReadOrRefused) {
  constexpr size_t kCases = 20'000;
  const std::string whole = state_dictionary();
  test::Numbers numbers(0);
  size_t read = 0;
  for (size_t i = 0; i < kCases; ++i) {
    std::string pickle = whole;
    for (size_t edits = 1 + numbers.below(3); edits > 0; --edits) {
      // Pieces of the original are likelier than noise to get past the first check.
      const size_t from = numbers.below(whole.size());
      const std::string piece = numbers.below(3) == 0
                                    ? std::string(1, static_cast<char>(numbers.below(256)))
                                    : whole.substr(from, numbers.below(4));
      const size_t at = numbers.below(pickle.size());
      pickle.replace(at, numbers.below(4), piece);
    }
    if (refusal_of(pickle) != "(no error)") continue;
    ++read;
    for (const auto& [name, tensor] : read_pickled_tensors(pickle)) {
      ASSERT_EQ(tensor.shape.size(), tensor.strides.size());
    }
  }
  EXPECT_GT(read, kCases / 100);
  EXPECT_LT(read, kCases / 2);
}

}  // namespace
}  // namespace isoline::checkpoint
