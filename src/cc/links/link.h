#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "bytes.h"

namespace torchbeast {

// Why a group cannot go on.
enum class Ending : uint8_t {
  kLost,     // Its server is gone, or sent a malformed reply.
  kFault,    // An env failed and could not be replaced.
  kRefusal,  // A setting is wrong, so trying again cannot help.
  kLeft,     // Its server is shutting down in good order.
};

class LinkError : public std::runtime_error {
 public:
  explicit LinkError(const std::string& reason, Ending ending = Ending::kLost)
      : std::runtime_error(reason), ending_(ending) {}

  Ending ending() const { return ending_; }

 private:
  Ending ending_;
};

// Carries one group's actions out and its steps back. The first reply, the
// reset, comes unasked; after it, each send() gets one reply.
//
// No method blocks or takes the GIL. One thread at a time may send() and
// receive(); any thread may close().
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // Copies `actions`. If the peer is gone, the next receive() reports it.
  virtual void send(ConstBytes actions) = 0;

  // Readable when receive() has a reply or an error.
  virtual int descriptor() const = 0;

  // The reply, if it has come; its bytes are valid until the next send().
  // Throws LinkError if none will ever come.
  virtual std::optional<ConstBytes> receive() = 0;

  // Tells the peer to close its envs. May be called again.
  virtual void close() = 0;
};

}  // namespace torchbeast
