#include "links/grpc_link.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <condition_variable>
#include <mutex>
#include <utility>

#include "batched_env.pb.h"
#include "links/completion_thread.h"
#include "links/mailbox.h"

namespace torchbeast {
namespace {

constexpr const char* kMethod = "/torchbeast.wire.BatchedEnv/Group";

std::shared_ptr<grpc::Channel> dial(const GrpcOptions& options) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : options.channel_arguments) arguments.SetInt(name, value);
  const auto credentials =
      options.authorities.empty()
          ? grpc::InsecureChannelCredentials()
          : grpc::SslCredentials({options.authorities, options.key, options.certificate});
  return grpc::CreateCustomChannel(options.address, credentials, arguments);
}

}  // namespace

// At most one operation is in flight at a time: start, write, read, write, read
// and so on, and finish after the first that fails.
class GrpcLink::Stream {
 public:
  Stream(const GrpcOptions& options, const std::string& hello) : stub_(dial(options)) {
    if (!request_.ParseFromString(hello)) throw std::invalid_argument("the hello is no Request");
    for (const auto& [name, value] : options.metadata) context_.AddMetadata(name, value);
    const std::scoped_lock lock(mutex_);
    call_ = stub_.PrepareCall(&context_, kMethod, thread_->queue());
    call_->StartCall(&on_started_);
  }

  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  ~Stream() {
    cancel();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !busy_; });
  }

  std::string take_greeting() {
    const std::scoped_lock lock(mutex_);
    const auto greeting = replies_.take();
    if (!greeting || busy_) throw std::logic_error("no greeting waits");
    busy_ = true;
    call_->Read(&bytes_, &on_read_);
    return std::string(*greeting);
  }

  void send(ConstBytes actions) {
    const std::scoped_lock lock(mutex_);
    if (busy_) throw std::logic_error("send() before the last reply came");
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
  void written(bool /*ok*/) { call_->Read(&bytes_, &on_read_); }

  void read(bool ok) {
    if (!ok) {
      call_->Finish(&status_, &on_finished_);
      return;
    }
    busy_ = false;
    // To a typed stub, bytes that do not parse look like the end of the stream.
    wire::Reply reply;
    if (!grpc::SerializationTraits<wire::Reply>::Deserialize(&bytes_, &reply).ok()) {
      end(LinkError("the server's reply is malformed: it is no Reply"));
    } else if (!std::exchange(greeted_, true)) {
      replies_.put(reply.SerializeAsString());
    } else if (reply.kind_case() == wire::Reply::kSteps) {
      replies_.put(std::move(*reply.mutable_steps()));
    } else if (reply.fault().leaving()) {
      end(LinkError("it is shutting down", Ending::kLeft));
    } else if (reply.has_fault()) {
      const wire::Fault& fault = reply.fault();
      end(LinkError(fault.message(), fault.usage() ? Ending::kRefusal : Ending::kFault));
    } else {
      end(LinkError("the server's reply is malformed: it holds no steps"));
    }
  }

  void finished(bool /*ok*/) {
    busy_ = false;
    end(LinkError("the stream ended: " + (status_.ok() ? "no reason" : status_.error_message())));
  }

  void end(const LinkError& error) {
    ended_ = true;
    replies_.fail(error);
  }

  std::shared_ptr<CompletionThread> thread_ = CompletionThread::shared();
  grpc::TemplatedGenericStub<wire::Request, grpc::ByteBuffer> stub_;
  grpc::ClientContext context_;
  Mailbox replies_;

  CompletionThread::Callback on_started_ = locked(&Stream::started);
  CompletionThread::Callback on_written_ = locked(&Stream::written);
  CompletionThread::Callback on_read_ = locked(&Stream::read);
  CompletionThread::Callback on_finished_ = locked(&Stream::finished);

  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable changed_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<wire::Request, grpc::ByteBuffer>> call_;
  wire::Request request_;
  grpc::ByteBuffer bytes_;
  grpc::Status status_;
  bool greeted_ = false;
  bool busy_ = true;
  bool ended_ = false;
};

GrpcLink::GrpcLink(const GrpcOptions& options, const std::string& hello)
    : stream_(std::make_unique<Stream>(options, hello)) {}

GrpcLink::~GrpcLink() = default;

std::string GrpcLink::take_greeting() { return stream_->take_greeting(); }

void GrpcLink::send(ConstBytes actions) { stream_->send(actions); }

int GrpcLink::descriptor() const { return stream_->replies().descriptor(); }

std::optional<ConstBytes> GrpcLink::receive() { return stream_->replies().take(); }

void GrpcLink::close() {
  stream_->replies().fail(LinkError("the link is closed"));
  stream_->cancel();
}

}  // namespace torchbeast
