#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>

#include "links/link.h"
#include "links/mailbox.h"

namespace torchbeast {

// A link whose far end is a thread of this process. The grpcio link and the
// in-process link are Python threads behind one of these, so the pool never
// calls into Python.
class BridgeLink : public Link {
 public:
  void send(ConstBytes actions) override;
  int descriptor() const override { return replies_.descriptor(); }
  std::optional<ConstBytes> receive() override { return replies_.take(); }
  void close() override;

  // The far end. next_actions() blocks until send(), or until close(), after
  // which it returns nothing.
  std::optional<std::string> next_actions();
  void reply(std::string steps);
  void fail(std::string reason);

 private:
  Mailbox replies_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> actions_;  // Guarded by mutex_.
  bool closed_ = false;                 // Guarded by mutex_.
};

}  // namespace torchbeast
