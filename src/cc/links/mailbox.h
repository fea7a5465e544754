#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "bytes.h"
#include "links/link.h"
#include "waker.h"

namespace torchbeast {

// Hands one reply at a time from a link's own thread to the pool. Never blocks.
class Mailbox {
 public:
  // Fails the mailbox if the last reply has not been taken: a peer that talks
  // out of turn cannot fill our memory.
  void put(std::string reply);

  // Makes take() throw, once a reply that is waiting has been taken. The first
  // error is kept.
  void fail(const LinkError& error);

  // The bytes are valid until take() next returns a reply. Throws LinkError.
  std::optional<ConstBytes> take();

  // Readable when take() has a reply or an error.
  int descriptor() const { return waker_.descriptor(); }

 private:
  Waker waker_;
  std::string taken_;  // Used only by the thread that takes.

  std::mutex mutex_;
  std::optional<std::string> waiting_;  // Guarded by mutex_.
  std::optional<LinkError> failure_;    // Guarded by mutex_.
};

}  // namespace torchbeast
