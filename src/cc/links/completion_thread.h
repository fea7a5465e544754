#pragma once

#include <grpcpp/completion_queue.h>

#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace torchbeast {

// Runs the callbacks of finished gRPC operations. An operation's tag is a
// pointer to its Callback.
class CompletionThread {
 public:
  using Callback = std::function<void(bool ok)>;

  // The one thread of this process, which ends with its last user.
  static std::shared_ptr<CompletionThread> shared() {
    static std::mutex mutex;
    static std::weak_ptr<CompletionThread> current;
    const std::scoped_lock lock(mutex);
    auto thread = current.lock();
    if (!thread) current = thread = std::make_shared<CompletionThread>();
    return thread;
  }

  CompletionThread() : thread_([this] { run(); }) {}
  CompletionThread(const CompletionThread&) = delete;
  CompletionThread& operator=(const CompletionThread&) = delete;
  ~CompletionThread() {
    queue_.Shutdown();
    thread_.join();
  }

  grpc::CompletionQueue* queue() { return &queue_; }

 private:
  void run() {
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok)) (*static_cast<Callback*>(tag))(ok);
  }

  grpc::CompletionQueue queue_;
  std::thread thread_;
};

}  // namespace torchbeast
