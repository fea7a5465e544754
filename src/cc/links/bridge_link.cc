#include "links/bridge_link.h"

#include <poll.h>

namespace torchbeast {

void BridgeLink::close() {
  const LinkError closed("the link is closed");
  replies_.fail(closed);
  actions_.fail(closed);
}

std::optional<std::string> BridgeLink::next_actions() {
  try {
    for (pollfd wait{far_descriptor(), POLLIN, 0};; poll(&wait, 1, -1)) {
      if (const auto actions = actions_.take()) return std::string(*actions);
    }
  } catch (const LinkError&) {
    return std::nullopt;
  }
}

}  // namespace torchbeast
