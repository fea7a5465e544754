// A gRPC C++ server that knows no service: Python answers its calls, in bytes. Only a stream's
// ordinary steps pass between the learner and the worker here, with no Python.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace torchbeast {

struct ServerOptions {
  std::string address;
  std::map<std::string, int> channel_arguments;
  // PEM text. TLS is on if there is a certificate, and clients need one if there are authorities.
  std::string certificate;
  std::string key;
  std::string authorities;
};

// One thread at a time may read, write, pass steps or finish. Any may do the rest. Every wait here
// ends when the call does: by `cancel`, by the client, or by the server's `stop`.
class ServerCall {
 public:
  using Metadata = std::vector<std::pair<std::string, std::string>>;

  virtual ~ServerCall() = default;

  virtual const std::string& method() const = 0;
  virtual const Metadata& metadata() const = 0;
  virtual bool is_active() = 0;

  // The next message, or nothing if there will be none.
  virtual std::optional<std::string> read() = 0;
  // Returns whether the call goes on.
  virtual bool write(const std::string& message) = 0;
  virtual void finish(int code, const std::string& details) = 0;
  virtual void cancel() = 0;

  // Passes each Request of actions to the `worker` socket, framed as in server/workers.py, and its
  // Reply of steps back. It stops short of anything else, and once the server drains. It returns
  // true if the worker owes an answer, and false if `read` is next.
  // A wait for the worker ends only when that socket is shut down.
  virtual bool pass_steps(int worker) = 0;
};

class GrpcServer {
 public:
  struct Event {
    std::shared_ptr<ServerCall> call;
    bool has_ended = false;  // Otherwise it has begun. Each call does both, in that order.
  };

  // Listens from now on. Throws std::runtime_error if it cannot.
  explicit GrpcServer(const ServerOptions& options);
  ~GrpcServer();

  int port() const;
  // For one thread, which it blocks. Gives nothing once `stop` is done.
  std::optional<Event> next_event();
  void drain();
  // Refuses new calls, and cancels those that are left after the grace. gRPC ends none in the midst
  // of a write, which a stopped client may never take. Past its patience, this only wakes whoever
  // waits on such a call.
  void stop(double grace_seconds, double patience_seconds);

 private:
  class State;  // Keeps gRPC's headers, which are slow to compile, in one file.
  std::shared_ptr<State> state_;
};

}  // namespace torchbeast
