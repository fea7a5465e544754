// The socket between a server and a worker, and what a server must know of the messages on it.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

namespace torchbeast {

// How protobuf opens field 2 if that is bytes, as a Request's actions and a Reply's steps are.
constexpr char kSecondField = 0x12;

// Whether it is a Request of actions and nothing more.
inline bool is_actions(const std::string& message) {
  constexpr size_t kLongestVarint = 5;
  if (message.empty() || message.front() != kSecondField) return false;
  uint64_t size = 0;
  for (size_t at = 1; at < message.size() && at <= kLongestVarint; ++at) {
    const auto byte = static_cast<uint8_t>(message[at]);
    size |= uint64_t{byte & 0x7FU} << (7 * (at - 1));
    if (byte < 0x80U) return size == message.size() - at - 1;
  }
  return false;
}

// Returns false if the socket was shut down.
inline bool send_frame(int socket, const std::string& message) {
  const uint64_t size = message.size();
  std::string frame(sizeof(size), '\0');
  std::memcpy(frame.data(), &size, sizeof(size));
  frame += message;
  for (size_t sent = 0; sent < frame.size();) {
    const ssize_t count = send(socket, &frame[sent], frame.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    sent += count < 0 ? 0 : static_cast<size_t>(count);
  }
  return true;
}

inline ssize_t receive_some(int socket, char* target, size_t size, int flags) {
  ssize_t count = recv(socket, target, size, flags);
  while (count < 0 && errno == EINTR) count = recv(socket, target, size, flags);
  return count;
}

// Waits for the next frame, and takes it only if it is a Reply of steps. If the socket is shut down
// within one, the next read finds that too.
inline std::optional<std::string> receive_steps(int socket) {
  uint64_t size = 0;
  std::array<char, sizeof(size) + 1> start{};
  if (receive_some(socket, start.data(), start.size(), MSG_PEEK) != ssize_t{start.size()} ||
      start.back() != kSecondField) {
    return std::nullopt;
  }
  receive_some(socket, start.data(), sizeof(size), 0);
  std::memcpy(&size, start.data(), sizeof(size));
  std::string message(size, '\0');
  for (size_t received = 0; received < size;) {
    const ssize_t count = receive_some(socket, &message[received], size - received, MSG_WAITALL);
    if (count <= 0) return std::nullopt;
    received += static_cast<size_t>(count);
  }
  return message;
}

}  // namespace torchbeast
