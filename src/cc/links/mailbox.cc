#include "links/mailbox.h"

#include <utility>

namespace torchbeast {

void Mailbox::put(std::string reply) {
  const std::scoped_lock lock(mutex_);
  if (failure_) return;
  if (waiting_) {
    failure_.emplace("the server sent a reply that was not asked for");
  } else {
    waiting_ = std::move(reply);
  }
  waker_.wake();
}

void Mailbox::fail(const LinkError& error) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = error;
  waker_.wake();
}

std::optional<ConstBytes> Mailbox::take() {
  const std::scoped_lock lock(mutex_);
  if (waiting_) {
    taken_ = std::move(*waiting_);
    waiting_.reset();
    if (!failure_) waker_.clear();
    return taken_;
  }
  if (failure_) throw LinkError(*failure_);
  return std::nullopt;
}

}  // namespace torchbeast
