#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "links/link.h"
#include "waker.h"

namespace torchbeast {

// A fault that comes sooner than this after a start counts as one without progress.
constexpr int64_t kStepsOfProgress = 10;

// What the pool tells whoever looks after the fleet.
struct Notice {
  enum class Kind : uint8_t {
    kProgressed,  // The group has taken kStepsOfProgress steps.
    kOverdue,     // Its reply is late. Comes again after each further timeout.
    kAnswered,    // That reply has come after all.
    kReplaced,    // An env failed, and its server built it anew.
    kEnded,       // The group has left the pool.
  };

  Kind kind = Kind::kEnded;
  int64_t group = 0;
  std::string text;               // Of kReplaced and kEnded. A peer's bytes.
  Ending ending = Ending::kLost;  // Of kEnded.
  int64_t env_id = 0;             // Of kReplaced, as is the next.
  bool had_progressed = false;
};

// Thread-safe; never blocks.
class Notices {
 public:
  // Only replacements can come without end. Past this many unread, they are dropped.
  static constexpr size_t kLimit = size_t{1} << 16U;

  void post(Notice notice) {
    const std::scoped_lock lock(mutex_);
    if (notice.kind == Notice::Kind::kReplaced && waiting_.size() >= kLimit) return;
    waiting_.push_back(std::move(notice));
    waker_.wake();
  }

  std::vector<Notice> take() {
    const std::scoped_lock lock(mutex_);
    waker_.clear();
    return std::exchange(waiting_, {});
  }

  // Readable while take() has any.
  int descriptor() const { return waker_.descriptor(); }

 private:
  Waker waker_;
  std::mutex mutex_;
  std::vector<Notice> waiting_;  // Guarded by mutex_.
};

}  // namespace torchbeast
