#pragma once

#include <memory>
#include <optional>
#include <string>

#include "links/link.h"

namespace torchbeast {

// A link over the gRPC C++ client. All such links share one thread.
class GrpcLink : public Link {
 public:
  GrpcLink(const std::string& address, int max_message_bytes);
  // Cancels the stream and waits for gRPC to hand back its buffers, which
  // needs nothing from the peer.
  ~GrpcLink() override;

  // Opens the stream: sends a serialised Request and returns the serialised
  // Reply. Call it once, before anything but close(). Blocks until the reply;
  // throws LinkError if the stream ends first, as close() makes it.
  std::string handshake(const std::string& request);

  void send(ConstBytes actions) override;
  int descriptor() const override;
  std::optional<ConstBytes> receive() override;
  void close() override;

 private:
  class Stream;  // Keeps gRPC's headers, which are slow to compile, in one file.
  std::unique_ptr<Stream> stream_;
};

}  // namespace torchbeast
