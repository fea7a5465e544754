#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <future>

#include "fixtures.h"
#include "links/mailbox.h"
#include "links/shared_memory_link.h"

namespace torchbeast::testing {
namespace {

TEST(Mailbox, IsReadableOnlyWhileAReplyWaits) {
  Mailbox mailbox;
  EXPECT_FALSE(is_readable(mailbox.descriptor()));
  EXPECT_EQ(mailbox.take(), std::nullopt);
  mailbox.put("steps");
  EXPECT_TRUE(is_readable(mailbox.descriptor()));
  EXPECT_EQ(mailbox.take(), "steps");
  EXPECT_FALSE(is_readable(mailbox.descriptor()));
}

TEST(Mailbox, DeliversTheLastReplyBeforeTheFirstFailure) {
  Mailbox mailbox;
  mailbox.put("steps");
  mailbox.fail(LinkError("cause"));
  mailbox.fail(LinkError("consequence"));
  EXPECT_EQ(mailbox.take(), "steps");
  EXPECT_TRUE(is_readable(mailbox.descriptor()));
  try {
    mailbox.take();
    FAIL();
  } catch (const LinkError& error) {
    EXPECT_STREQ(error.what(), "cause");
  }
}

TEST(Mailbox, FailsWhenThePeerTalksOutOfTurn) {
  Mailbox mailbox;
  mailbox.put("one");
  mailbox.put("two");
  EXPECT_EQ(mailbox.take(), "one");
  EXPECT_THROW(mailbox.take(), LinkError);
}

TEST(BridgeLink, SendAndCloseWakeTheFarEnd) {
  BridgeLink link;
  auto waiting = std::async(std::launch::async, [&] { return link.next_actions(); });
  link.send("actions");
  EXPECT_EQ(waiting.get(), "actions");
  waiting = std::async(std::launch::async, [&] { return link.next_actions(); });
  link.close();
  EXPECT_EQ(waiting.get(), std::nullopt);
  EXPECT_THROW(link.receive(), LinkError);
}

class SharedMemory : public ::testing::Test {
 protected:
  static constexpr uint64_t kSize = 64;

  void SetUp() override {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    const FileDescriptor ours(ends[0], "socketpair");
    server_.emplace(ends[1], "socketpair");
    ASSERT_EQ(ftruncate(memory_.get(), kSize), 0);
    link_.emplace(memory_.get(), ours.get());
  }

  void announce(char kind, uint64_t size, uint64_t start, const std::string& text = "") {
    const std::string header = on_wire<uint64_t>({size, start});
    ASSERT_EQ(pwrite(memory_.get(), header.data(), header.size(), 0), 16);
    ASSERT_GE(pwrite(memory_.get(), text.data(), text.size(), 32), 0);
    ASSERT_EQ(write(server_->get(), &kind, 1), 1);
  }

  FileDescriptor memory_{memfd_create("test", 0), "memfd_create"};
  std::optional<FileDescriptor> server_;
  std::optional<SharedMemoryLink> link_;
};

TEST_F(SharedMemory, CarriesActionsAndReplies) {
  link_->send("left");
  EXPECT_TRUE(is_readable(server_->get()));
  std::string actions(4, ' ');
  ASSERT_EQ(pread(memory_.get(), actions.data(), 4, SharedMemoryLink::kHeaderSize), 4);
  EXPECT_EQ(actions, "left");

  EXPECT_EQ(link_->receive(), std::nullopt);
  announce(SharedMemoryLink::kSteps, 5, 32, "steps");
  EXPECT_EQ(link_->receive(), "steps");
}

TEST_F(SharedMemory, RefusesAReplyOutsideTheRegion) {
  announce(SharedMemoryLink::kSteps, 33, 32);
  EXPECT_THROW(link_->receive(), LinkError);
  announce(SharedMemoryLink::kSteps, 2, UINT64_MAX);
  EXPECT_THROW(link_->receive(), LinkError);
}

TEST_F(SharedMemory, ReportsAFault) {
  announce(static_cast<char>(Ending::kFault), 4, 32, "oops");
  EXPECT_THROW(link_->receive(), LinkError);
}

TEST_F(SharedMemory, SurvivesSendingToADeadServer) {
  server_.reset();
  link_->send("left");
  EXPECT_TRUE(is_readable(link_->descriptor()));
  EXPECT_THROW(link_->receive(), LinkError);
}

}  // namespace
}  // namespace torchbeast::testing
