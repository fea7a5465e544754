#pragma once

#include <sys/eventfd.h>

#include "file_descriptor.h"

namespace torchbeast {

// Lets any thread end another's poll(). Never blocks.
class Waker {
 public:
  Waker() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {}

  // Readable from wake() until clear().
  int descriptor() const { return event_.get(); }

  void wake() { eventfd_write(event_.get(), 1); }

  void clear() {
    eventfd_t count = 0;
    eventfd_read(event_.get(), &count);
  }

 private:
  FileDescriptor event_;
};

}  // namespace torchbeast
