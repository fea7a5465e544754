#pragma once

#include <cstddef>
#include <optional>

#include "file_descriptor.h"
#include "links/link.h"

namespace torchbeast {

// A link to a server that this process started. Each side writes into a shared
// region and then sends one byte on a socket, whose end also tells either side
// that the other has died. torchbeast/server/stream.py is the far end.
//
// The region: the size of what was last written (uint64), where the reply starts
// (uint64), the actions, the reply.
class SharedMemoryLink : public Link {
 public:
  static constexpr size_t kHeaderSize = 16;
  // The server's byte says what the reply is: steps, or else an Ending, with
  // UTF-8 text for a reply.
  static constexpr char kSteps = 0;

  // Duplicates the socket and maps `memory`, which the server must have sized.
  SharedMemoryLink(int memory, int socket);
  ~SharedMemoryLink() override;

  void send(ConstBytes actions) override;
  int descriptor() const override { return socket_.get(); }
  std::optional<ConstBytes> receive() override;
  void close() override;

 private:
  FileDescriptor socket_;
  MutableBytes region_;
};

}  // namespace torchbeast
