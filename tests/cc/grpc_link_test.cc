#ifdef TORCHBEAST_NATIVE_GRPC
#include "links/grpc_link.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>
#include <gtest/gtest.h>

#include "batched_env.pb.h"
#include "fixtures.h"

namespace torchbeast::testing {
namespace {

// Sends its replies at once, unasked, and ends the stream with the status OK.
class Script : public grpc::CallbackGenericService {
 public:
  explicit Script(std::vector<std::string> replies) : replies_(std::move(replies)) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    builder.RegisterCallbackGenericService(this);
    server_ = builder.BuildAndStart();
  }
  ~Script() override { server_->Shutdown(); }

  GrpcOptions options() const {
    return {"127.0.0.1:" + std::to_string(port_), {{"grpc.enable_http_proxy", 0}}, "", "", "", {}};
  }

 private:
  struct Reactor : grpc::ServerGenericBidiReactor {
    explicit Reactor(const std::vector<std::string>& script) : replies(script) {
      OnWriteDone(true);
    }
    void OnWriteDone(bool ok) override {
      if (!ok || next == replies.size()) return Finish(grpc::Status::OK);
      const grpc::Slice slice(replies[next++]);
      buffer = grpc::ByteBuffer(&slice, 1);
      StartWrite(&buffer);
    }
    void OnDone() override { delete this; }

    const std::vector<std::string> replies;
    size_t next = 0;
    grpc::ByteBuffer buffer;
  };

  grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext*) override {
    return new Reactor(replies_);
  }

  std::vector<std::string> replies_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

std::string steps(const std::string& bytes) {
  wire::Reply reply;
  reply.set_steps(bytes);
  return reply.SerializeAsString();
}

Link& once_readable(Link& link) {
  pollfd wait{link.descriptor(), POLLIN, 0};
  EXPECT_EQ(poll(&wait, 1, 30000), 1);
  return link;
}

LinkError ending_after(const std::vector<std::string>& last) {
  std::vector<std::string> replies{steps("greeting"), steps("reset")};
  replies.insert(replies.end(), last.begin(), last.end());
  const Script server(replies);
  GrpcLink link(server.options(), "");
  once_readable(link);
  EXPECT_EQ(link.take_greeting(), steps("greeting"));
  EXPECT_EQ(once_readable(link).receive(), "reset");
  link.send("actions");
  try {
    once_readable(link).receive();
  } catch (const LinkError& error) {
    return error;
  }
  return LinkError("no error");
}

TEST(GrpcLink, TellsTheEndingsOfAStreamApart) {
  wire::Reply fault;
  fault.mutable_fault()->set_message("boom");
  EXPECT_EQ(ending_after({fault.SerializeAsString()}).ending(), Ending::kFault);
  fault.mutable_fault()->set_usage(true);
  EXPECT_EQ(ending_after({fault.SerializeAsString()}).ending(), Ending::kRefusal);
  fault.mutable_fault()->set_leaving(true);
  EXPECT_EQ(ending_after({fault.SerializeAsString()}).ending(), Ending::kLeft);
  EXPECT_EQ(ending_after({}).ending(), Ending::kLost);
  EXPECT_STREQ(ending_after({"\xff"}).what(), "the server's reply is malformed: it is no Reply");
}

TEST(GrpcLink, MayBeDestroyedAtAnyStage) {
  const Script server({steps("greeting"), steps("reset")});
  for (int round = 0; round < 90; ++round) {
    GrpcLink link(server.options(), "");
    if (round % 3 > 0) once_readable(link);
    if (round % 3 > 1) link.take_greeting();
    link.close();
    EXPECT_TRUE(is_readable(link.descriptor()));
  }
}

}  // namespace
}  // namespace torchbeast::testing
#endif
