#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "links/link.h"

namespace torchbeast {

struct GrpcOptions {
  std::string address;
  std::map<std::string, int> channel_arguments;
  // PEM text. TLS is on if there are authorities.
  std::string authorities;
  std::string key;
  std::string certificate;
  std::map<std::string, std::string> metadata;
};

// A link over the gRPC C++ client. All such links share one thread.
class GrpcLink : public Link {
 public:
  // Opens the stream with `hello`, a serialised Request.
  GrpcLink(const GrpcOptions& options, const std::string& hello);
  // Cancels the stream and waits for gRPC to hand back its buffers, which
  // needs nothing from the peer.
  ~GrpcLink() override;

  // The serialised Reply to the hello. Call it once, when descriptor() is first
  // readable, and before anything but close(). Throws LinkError if none came.
  std::string take_greeting();

  void send(ConstBytes actions) override;
  int descriptor() const override;
  std::optional<ConstBytes> receive() override;
  void close() override;

 private:
  class Stream;  // Keeps gRPC's headers, which are slow to compile, in one file.
  std::unique_ptr<Stream> stream_;
};

}  // namespace torchbeast
