#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace torchbeast {

// Owns a file descriptor.
class FileDescriptor {
 public:
  // Takes the result of the system call `origin`, and throws if that failed.
  FileDescriptor(int descriptor, const char* origin) : descriptor_(descriptor) {
    if (descriptor < 0) {
      throw std::system_error(errno, std::generic_category(), origin);
    }
  }
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor() { ::close(descriptor_); }

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

}  // namespace torchbeast
