#include "base/file.h"

#include <gmock/gmock.h>
#include <sys/stat.h>

#include <future>

#include "base/files.h"
#include "support/errors.h"
#include "support/temporary_folder.h"

namespace isoline {
namespace {

namespace fs = std::filesystem;
using test::error_of;
using ::testing::HasSubstr;

class FileTest : public ::testing::Test {
 protected:
  ptrdiff_t entries() const { return std::distance(fs::directory_iterator(folder.path()), {}); }
  std::string refusal() const {
    return error_of([&] { read_text_file(path); });
  }

  const test::TemporaryFolder folder;
  const fs::path path = folder.path() / "file";
};

TEST_F(FileTest, TextLosesOnlyALeadingByteOrderMark) {
  EXPECT_EQ(read_text_file(folder.write(path, "\uFEFFone\r\n\uFEFF")), "one\r\n\uFEFF");
  EXPECT_EQ(read_text_file(folder.write(path, "")), "");
}

TEST_F(FileTest, Utf16IsRefusedByName) {
  for (const char* mark : {"\xFF\xFE", "\xFE\xFF"}) {
    folder.write(path, mark);
    EXPECT_EQ(refusal(), path.string() + " is saved as UTF-16; save it as UTF-8");
  }
}

TEST_F(FileTest, HugeTextIsRefusedUnread) {
  fs::resize_file(folder.write(path, ""), kMaxTextFileBytes + 1);
  EXPECT_THAT(refusal(), HasSubstr("has 268435457 bytes"));
}

TEST_F(FileTest, OnlyARegularFileOpens) {
  EXPECT_EQ(refusal(), "cannot open " + path.string() + ": No such file or directory");
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  EXPECT_EQ(refusal(), path.string() + " is not a regular file");
}

TEST_F(FileTest, AFileThatShrinksGivesAnError) {
  const File file(folder.write(path, "0123456789"));
  std::string bytes(4, ' ');
  const auto read = [&] { file.read(3, std::as_writable_bytes(std::span(bytes))); };
  read();
  EXPECT_EQ(bytes, "3456");
  fs::resize_file(path, 5);
  EXPECT_THAT(error_of(read), HasSubstr("is truncated: it ends before byte 6"));
}

TEST_F(FileTest, ALockLastsUntilTheFileCloses) {
  File second(path, File::Mode::kAppend);
  {
    File first(path, File::Mode::kAppend);
    first.lock();
    EXPECT_FALSE(second.try_lock());
  }
  EXPECT_TRUE(second.try_lock());
}

TEST_F(FileTest, ADanglingLinkIsNotAnAbsentFile) {
  const FolderFiles files(path.parent_path());
  EXPECT_TRUE(files.read_json_if_present(path.filename()).keys().empty());
  fs::create_symlink("gone", path);
  EXPECT_THAT(error_of([&] { files.read_json_if_present(path.filename()); }),
              HasSubstr("cannot open"));
}

TEST_F(FileTest, AtomicWritersAtOnceNeverShowAPart) {
  constexpr size_t kSize = 10'000;
  const auto write_and_read = [&](char letter) {
    for (int round = 0; round < 20; ++round) {
      write_file_atomically(path, std::string(kSize, letter));
      const std::string seen = read_text_file(path);
      ASSERT_TRUE(seen == std::string(kSize, 'a') || seen == std::string(kSize, 'b'));
    }
  };
  auto other = std::async(std::launch::async, write_and_read, 'a');
  write_and_read('b');
  other.get();
  EXPECT_EQ(entries(), 1);
}

TEST_F(FileTest, AFailedAtomicWriteLeavesNoDraft) {
  fs::create_directory(path);
  EXPECT_THAT(error_of([&] { write_file_atomically(path, "text"); }),
              "cannot write " + path.string() + ": Is a directory");
  EXPECT_EQ(entries(), 1);
}

}  // namespace
}  // namespace isoline
