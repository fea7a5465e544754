#include "links/shared_memory_link.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>
#include <system_error>

namespace torchbeast {
namespace {

MutableBytes map_whole(int memory) {
  struct stat status{};
  if (fstat(memory, &status) != 0) {
    throw std::system_error(errno, std::generic_category(), "fstat");
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size < SharedMemoryLink::kHeaderSize) {
    throw LinkError("the server did not set up the shared memory");
  }
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  if (data == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "mmap");
  }
  return {static_cast<char*>(data), size};
}

}  // namespace

SharedMemoryLink::SharedMemoryLink(int memory, int socket)
    : socket_(fcntl(socket, F_DUPFD_CLOEXEC, 0), "fcntl"), region_(map_whole(memory)) {}

SharedMemoryLink::~SharedMemoryLink() { munmap(region_.data, region_.size); }

void SharedMemoryLink::send(ConstBytes actions) {
  if (actions.size() > region_.size - kHeaderSize) {
    throw std::invalid_argument("the actions do not fit the shared memory");
  }
  std::memcpy(region_.data + kHeaderSize, actions.data(), actions.size());
  store<uint64_t>(region_.data, actions.size());
  const char wake_up = 0;
  ::send(socket_.get(), &wake_up, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

std::optional<ConstBytes> SharedMemoryLink::receive() {
  char kind = kSteps;
  const ssize_t count = recv(socket_.get(), &kind, 1, MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return std::nullopt;
  if (count <= 0) throw LinkError("the server has gone");

  const auto size = load<uint64_t>(region_.data);
  const auto start = load<uint64_t>(region_.data + sizeof(uint64_t));
  if (start > region_.size || size > region_.size - start) {
    throw LinkError("the reply does not fit the shared memory");
  }
  const ConstBytes reply(region_.data + start, size);
  if (kind != kSteps) {
    const bool is_known = static_cast<uint8_t>(kind) <= static_cast<uint8_t>(Ending::kLeft);
    throw LinkError(std::string(reply), is_known ? static_cast<Ending>(kind) : Ending::kLost);
  }
  return reply;
}

void SharedMemoryLink::close() { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace torchbeast
