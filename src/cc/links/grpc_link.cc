#include "links/grpc_link.h"

#include <grpcpp/grpcpp.h>

#include <condition_variable>
#include <mutex>
#include <utility>

#include "batched_env.grpc.pb.h"
#include "links/completion_thread.h"
#include "links/mailbox.h"

namespace torchbeast {
namespace {

std::shared_ptr<grpc::Channel> dial(const std::string& address, int max_message_bytes) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(max_message_bytes);
  // Clusters set http_proxy for downloads; env traffic must not follow it.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace

// Exactly one operation is in flight at a time: start, write, read, write, read
// and so on, and finish after the first that fails.
class GrpcLink::Stream {
 public:
  Stream(const std::string& address, int max_message_bytes)
      : stub_(wire::BatchedEnv::NewStub(dial(address, max_message_bytes))) {}

  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  ~Stream() {
    cancel();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !busy_; });
  }

  std::string handshake(const std::string& request) {
    std::unique_lock lock(mutex_);
    if (call_ || !request_.ParseFromString(request)) {
      throw std::invalid_argument("a link takes one handshake, with a serialised Request");
    }
    busy_ = true;
    call_ = stub_->PrepareAsyncGroup(&context_, thread_->queue());
    call_->StartCall(&on_started_);
    changed_.wait(lock, [this] { return greeting_ || !busy_; });
    if (greeting_) return *greeting_;
    throw LinkError(ending());
  }

  void send(ConstBytes actions) {
    const std::scoped_lock lock(mutex_);
    if (!call_ || busy_) throw std::logic_error("send() before the last reply came");
    if (ended_) return;
    request_.set_actions(actions.data(), actions.size());
    busy_ = true;
    call_->Write(request_, &on_written_);
  }

  void cancel() { context_.TryCancel(); }

  Mailbox& replies() { return replies_; }

 private:
  using Handler = void (Stream::*)(bool ok);

  CompletionThread::Callback locked(Handler handler) {
    return [this, handler](bool ok) {
      // Notifies under the lock, because the destructor may be the waiter.
      const std::scoped_lock lock(mutex_);
      (this->*handler)(ok);
      changed_.notify_all();
    };
  }

  void started(bool ok) {
    if (ok) {
      call_->Write(request_, &on_written_);
    } else {
      call_->Finish(&status_, &on_finished_);
    }
  }

  // Reads even after a failed write: the server may have sent a fault first.
  void written(bool /*ok*/) { call_->Read(&reply_, &on_read_); }

  void read(bool ok) {
    if (!ok) {
      call_->Finish(&status_, &on_finished_);
    } else if (!greeting_) {
      greeting_ = reply_.SerializeAsString();
      call_->Read(&reply_, &on_read_);
    } else if (reply_.kind_case() == wire::Reply::kSteps) {
      busy_ = false;
      replies_.put(std::move(*reply_.mutable_steps()));
    } else {
      busy_ = false;
      ended_ = true;
      replies_.fail(reply_.has_fault() ? reply_.fault().message()
                                       : "the server's reply holds no steps");
    }
  }

  void finished(bool /*ok*/) {
    busy_ = false;
    ended_ = true;
    replies_.fail(ending());
  }

  std::string ending() const {
    return "the server has gone: " +
           (status_.ok() ? std::string("it ended the stream") : status_.error_message());
  }

  std::shared_ptr<CompletionThread> thread_ = CompletionThread::shared();
  std::unique_ptr<wire::BatchedEnv::Stub> stub_;
  grpc::ClientContext context_;
  Mailbox replies_;

  CompletionThread::Callback on_started_ = locked(&Stream::started);
  CompletionThread::Callback on_written_ = locked(&Stream::written);
  CompletionThread::Callback on_read_ = locked(&Stream::read);
  CompletionThread::Callback on_finished_ = locked(&Stream::finished);

  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable changed_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<wire::Request, wire::Reply>> call_;
  wire::Request request_;
  wire::Reply reply_;
  grpc::Status status_;
  std::optional<std::string> greeting_;
  bool busy_ = false;
  bool ended_ = false;
};

GrpcLink::GrpcLink(const std::string& address, int max_message_bytes)
    : stream_(std::make_unique<Stream>(address, max_message_bytes)) {}

GrpcLink::~GrpcLink() = default;

std::string GrpcLink::handshake(const std::string& request) { return stream_->handshake(request); }

void GrpcLink::send(ConstBytes actions) { stream_->send(actions); }

int GrpcLink::descriptor() const { return stream_->replies().descriptor(); }

std::optional<ConstBytes> GrpcLink::receive() { return stream_->replies().take(); }

void GrpcLink::close() {
  stream_->replies().fail("the link is closed");
  stream_->cancel();
}

}  // namespace torchbeast
