#include "server/grpc_server.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>

#include "server/worker_link.h"

namespace torchbeast {
namespace {

using Seconds = std::chrono::duration<double>;
// An operation's tag is a pointer to one.
using Callback = std::function<void(bool ok)>;

std::shared_ptr<grpc::ServerCredentials> credentials_of(const ServerOptions& options) {
  if (options.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls(
      options.authorities.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                  : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = options.authorities;
  tls.pem_key_cert_pairs.push_back({options.key, options.certificate});
  return grpc::SslServerCredentials(tls);
}

std::string text_of(const grpc::ByteBuffer& buffer) {
  std::string text;
  std::vector<grpc::Slice> slices;
  if (!buffer.Dump(&slices).ok()) return text;
  text.reserve(buffer.Length());
  for (const grpc::Slice& slice : slices) text.append(slice.begin(), slice.end());
  return text;
}

class Call : public ServerCall, public std::enable_shared_from_this<Call> {
 public:
  // The server's thread calls `tell` once the call has begun, and once it has ended.
  using Tell = std::function<void(const std::shared_ptr<Call>& call, bool has_ended)>;

  Call(Tell tell, std::shared_ptr<const std::atomic<bool>> is_draining)
      : tell_(std::move(tell)), is_draining_(std::move(is_draining)) {}

  // Until it has begun, the caller must keep it. One that never begins tells nothing.
  void request(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue* queue) {
    rpc_->context.AsyncNotifyWhenDone(&on_done_);
    service.RequestCall(&rpc_->context, &rpc_->stream, queue, queue, &on_begun_);
  }

  const std::string& method() const override { return method_; }
  const Metadata& metadata() const override { return metadata_; }

  bool is_active() override {
    const std::scoped_lock lock(mutex_);
    return !is_done_ && !is_abandoned_;
  }

  std::optional<std::string> read() override {
    if (unread_) return std::exchange(unread_, std::nullopt);
    std::unique_lock lock(mutex_);
    if (!may_go_on()) return std::nullopt;
    ++pending_;
    rpc_->stream.Read(&received_, &on_read_);
    wait_for_operations(lock);
    return pending_ == 0 && has_read_ ? std::optional(text_of(received_)) : std::nullopt;
  }

  bool write(const std::string& message) override {
    start_write(message);
    std::unique_lock lock(mutex_);
    wait_for_operations(lock);
    return has_written_ && may_go_on();
  }

  void finish(int code, const std::string& details) override {
    const std::scoped_lock lock(mutex_);
    if (!may_go_on()) return;
    is_finishing_ = true;
    ++pending_;
    rpc_->stream.Finish({static_cast<grpc::StatusCode>(code), details}, &on_finished_);
  }

  void cancel() override {
    const std::scoped_lock lock(mutex_);
    if (!is_done_) rpc_->context.TryCancel();
  }

  void abandon() {
    const std::scoped_lock lock(mutex_);
    is_abandoned_ = true;
    changed_.notify_all();
  }

  bool pass_steps(int worker) override {
    // Each read also waits for the write before it, so this thread wakes once for both.
    while ((unread_ = read()) && !*is_draining_ && is_actions(*unread_)) {
      const bool is_sent = send_frame(worker, *unread_);
      unread_.reset();
      const auto steps = is_sent ? receive_steps(worker) : std::nullopt;
      if (!steps) return true;
      start_write(*steps);
    }
    return false;
  }

 private:
  struct Rpc {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter stream{&context};
  };

  bool may_go_on() const { return !(is_done_ || is_finishing_ || is_abandoned_); }

  void wait_for_operations(std::unique_lock<std::mutex>& lock) {
    changed_.wait(lock, [this] { return pending_ == 0 || is_abandoned_; });
  }

  void start_write(const std::string& message) {
    const grpc::Slice slice(message);
    const std::scoped_lock lock(mutex_);
    if (!may_go_on()) return;
    ++pending_;
    rpc_->stream.Write(grpc::ByteBuffer(&slice, 1), &on_written_);
  }

  void begun(bool ok) {
    if (!ok) return;
    method_ = rpc_->context.method();
    for (const auto& [name, value] : rpc_->context.client_metadata()) {
      metadata_.emplace_back(std::string(name.begin(), name.end()),
                             std::string(value.begin(), value.end()));
    }
    tell_(shared_from_this(), false);
  }

  // With the `result` of an operation, or with none for the end of the call.
  void note(bool* result, bool ok) {
    std::unique_lock lock(mutex_);
    if (result == nullptr) {
      is_done_ = true;
    } else {
      *result = ok;
      --pending_;
    }
    if (pending_ > 0) return;
    // A server cannot stop while gRPC's part of a call is held, as Python might for long.
    const std::unique_ptr<Rpc> ended = is_done_ ? std::move(rpc_) : nullptr;
    lock.unlock();
    changed_.notify_all();
    if (ended) tell_(shared_from_this(), true);
  }

  Tell tell_;
  std::shared_ptr<const std::atomic<bool>> is_draining_;
  std::string method_;
  Metadata metadata_;
  std::optional<std::string> unread_;

  Callback on_begun_ = [this](bool ok) { begun(ok); };
  Callback on_read_ = [this](bool ok) { note(&has_read_, ok); };
  Callback on_written_ = [this](bool ok) { note(&has_written_, ok); };
  Callback on_finished_ = [this](bool ok) { note(&has_written_, ok); };
  Callback on_done_ = [this](bool ok) { note(nullptr, ok); };

  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable changed_;
  std::unique_ptr<Rpc> rpc_ = std::make_unique<Rpc>();  // Until it is done and nothing is pending.
  grpc::ByteBuffer received_;
  int pending_ = 0;
  bool has_read_ = false;
  bool has_written_ = false;
  bool is_finishing_ = false;
  bool is_done_ = false;
  bool is_abandoned_ = false;
};

}  // namespace

class GrpcServer::State {
 public:
  explicit State(const ServerOptions& options) {
    grpc::ServerBuilder builder;
    for (const auto& [name, value] : options.channel_arguments) {
      builder.AddChannelArgument(name, value);
    }
    builder.AddListeningPort(options.address, credentials_of(options), &port_);
    builder.RegisterAsyncGenericService(&service_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) throw std::runtime_error("cannot listen");
    thread_ = std::thread([this] { run(); });
  }

  int port() const { return port_; }
  void drain() { *is_draining_ = true; }

  std::optional<Event> next_event() {
    std::unique_lock lock(mutex_);
    // Only now, so that calls which come faster than Python takes them do not pile up here.
    if (!awaited_ && !is_stopping_ && events_.empty()) {
      const auto tell = [this](const auto& call, bool has_ended) { add_event(call, has_ended); };
      awaited_ = std::make_shared<Call>(tell, is_draining_);
      awaited_->request(service_, queue_.get());
    }
    changed_.wait(lock, [this] { return !events_.empty() || has_stopped_; });
    if (events_.empty()) return std::nullopt;
    Event event = std::move(events_.front());
    events_.pop_front();
    return event;
  }

  // `self` keeps this for as long as gRPC needs it.
  void stop(std::shared_ptr<State> self, Seconds grace, Seconds patience) {
    std::unique_lock lock(mutex_);
    if (std::exchange(is_stopping_, true)) return;
    std::thread([self = std::move(self), grace] { self->shut_down(grace); }).detach();
    changed_.wait_for(lock, patience, [this] { return has_stopped_; });
    for (const auto& call : active_) call->abandon();
    has_stopped_ = true;
    changed_.notify_all();
  }

 private:
  void shut_down(Seconds grace) {
    server_->Shutdown(std::chrono::system_clock::now() +
                      std::chrono::duration_cast<std::chrono::milliseconds>(grace));
    queue_->Shutdown();
    thread_.join();
    const std::scoped_lock lock(mutex_);
    has_stopped_ = true;
    changed_.notify_all();
  }

  void run() {
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) {
      (*static_cast<Callback*>(tag))(ok);
      just_ended_.reset();
    }
  }

  void add_event(const std::shared_ptr<Call>& call, bool has_ended) {
    const std::scoped_lock lock(mutex_);
    if (has_ended) {
      active_.erase(just_ended_ = call);
    } else {
      active_.insert(std::exchange(awaited_, nullptr));
    }
    events_.push_back({call, has_ended});
    changed_.notify_all();
  }

  std::shared_ptr<std::atomic<bool>> is_draining_ = std::make_shared<std::atomic<bool>>(false);
  int port_ = 0;
  grpc::AsyncGenericService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<Call> just_ended_;  // It must outlive its own callback.
  std::thread thread_;

  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable changed_;
  std::shared_ptr<Call> awaited_;
  std::set<std::shared_ptr<Call>> active_;
  std::deque<Event> events_;  // Two at most for each call that has begun.
  bool is_stopping_ = false;
  bool has_stopped_ = false;
};

GrpcServer::GrpcServer(const ServerOptions& options) : state_(std::make_shared<State>(options)) {}

GrpcServer::~GrpcServer() { stop(0, 1); }

int GrpcServer::port() const { return state_->port(); }

std::optional<GrpcServer::Event> GrpcServer::next_event() { return state_->next_event(); }

void GrpcServer::drain() { state_->drain(); }

void GrpcServer::stop(double grace_seconds, double patience_seconds) {
  state_->stop(state_, Seconds(grace_seconds), Seconds(patience_seconds));
}

}  // namespace torchbeast
