#pragma once

#include <optional>
#include <string>
#include <utility>

#include "links/link.h"
#include "links/mailbox.h"

namespace torchbeast {

// A link whose far end is in this process. The grpcio link and the in-process
// link are Python code behind one of these, so the pool never calls into Python.
class BridgeLink : public Link {
 public:
  void send(ConstBytes actions) override { actions_.put(std::string(actions)); }
  int descriptor() const override { return replies_.descriptor(); }
  std::optional<ConstBytes> receive() override { return replies_.take(); }
  void close() override;

  // The far end. next_actions() blocks until send(), or until close(), after
  // which it returns nothing.
  std::optional<std::string> next_actions();
  // Readable when next_actions() would not block.
  int far_descriptor() const { return actions_.descriptor(); }
  void reply(std::string steps) { replies_.put(std::move(steps)); }
  void fail(const LinkError& error) { replies_.fail(error); }

 private:
  Mailbox actions_;
  Mailbox replies_;
};

}  // namespace torchbeast
