#include "links/bridge_link.h"

#include <utility>

namespace torchbeast {

void BridgeLink::send(ConstBytes actions) {
  {
    const std::scoped_lock lock(mutex_);
    actions_ = std::string(actions);
  }
  changed_.notify_one();
}

void BridgeLink::close() {
  replies_.fail("the link is closed");
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
}

std::optional<std::string> BridgeLink::next_actions() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return closed_ || actions_; });
  if (closed_) return std::nullopt;
  return std::exchange(actions_, std::nullopt);
}

void BridgeLink::reply(std::string steps) { replies_.put(std::move(steps)); }

void BridgeLink::fail(std::string reason) { replies_.fail(std::move(reason)); }

}  // namespace torchbeast
