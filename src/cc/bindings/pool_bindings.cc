#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "bindings/policy_bindings.h"
#include "pool/actor_pool.h"
#include "pool/rollout_store.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

using Buffers = std::vector<py::buffer>;
using Sizes = std::vector<size_t>;

// Keeps Python's buffers alive and in place. Only bindings own one, so that it
// is destroyed under the GIL and never under a lock of the pool.
class Loan {
 public:
  std::vector<MutableBytes> borrow(const Buffers& buffers) {
    std::vector<MutableBytes> arrays;
    for (const py::buffer& buffer : buffers) {
      const py::buffer_info& info = views_.emplace_back(buffer.request(/*writable=*/true));
      if (PyBuffer_IsContiguous(info.view(), 'C') == 0) {
        throw py::value_error("the pool needs contiguous arrays");
      }
      arrays.push_back({static_cast<char*>(info.ptr), static_cast<size_t>(info.view()->len)});
    }
    return arrays;
  }

 private:
  std::vector<py::buffer_info> views_;
};

// A store, the capacity of a batch, its five lists of arrays, and the players.
using PolicyParts = std::tuple<std::shared_ptr<RolloutStore>, size_t, Buffers, Buffers, Buffers,
                               Buffers, Buffers, Sizes>;

enum class Stop : uint8_t { kClosed, kDone, kNotFinite };

// The loan is the first base, so it outlives the pool.
class BorrowingPool : private Loan, public ActorPool {
 public:
  BorrowingPool(const std::vector<PolicyParts>& parts, bool lockstep)
      : ActorPool(borrow_policies(*this, parts), lockstep) {}

  // Answers one batch for each of `noise`. With none, it goes on until the policy is suspended.
  // The `parts` are the pool's own arrays.
  Stop answer_with(NativePolicy& policy, BatchParts parts, const std::optional<Floats>& noise) {
    const PolicyBatch batch = batch_of(parts);
    const size_t batches = noise ? static_cast<size_t>(noise->shape(0)) : 0;
    const py::gil_scoped_release release;
    for (size_t at = 0; noise ? at < batches : policy.is_current(); ++at) {
      const auto rows = next_batch(std::numeric_limits<double>::infinity());
      if (!rows) return Stop::kClosed;
      const Clock::time_point start = Clock::now();
      const int64_t version = policy.act(
          batch, *rows, noise ? std::optional(noise_of(*noise, at, *rows)) : std::nullopt);
      const std::chrono::duration<double> spent = Clock::now() - start;
      seconds_in_policy_ = seconds_in_policy_ + spent.count();
      const auto is_finite = [](float x) { return std::isfinite(x); };
      if (!std::all_of(batch.log_prob, batch.log_prob + *rows, is_finite)) return Stop::kNotFinite;
      answer({version});
    }
    return Stop::kDone;
  }

  double seconds_in_policy() const { return seconds_in_policy_; }

 private:
  static Policies borrow_policies(Loan& loan, const std::vector<PolicyParts>& parts) {
    Policies policies;
    for (const auto& [store, capacity, steps, state, answers, next_state, env_id, players] :
         parts) {
      require(store != nullptr);
      policies.push_back({store,
                          {capacity, loan.borrow(steps), loan.borrow(state), loan.borrow(answers),
                           loan.borrow(next_state), loan.borrow(env_id)},
                          players});
    }
    return policies;
  }

  std::atomic<double> seconds_in_policy_ = 0;
};

std::vector<double> episode_returns(const RolloutSummary& summary) {
  std::vector<double> returns;
  returns.reserve(summary.tally.episodes.size());
  for (const Episode& episode : summary.tally.episodes) returns.push_back(episode.total_reward);
  return returns;
}

std::vector<size_t> episode_columns(const RolloutSummary& summary) {
  std::vector<size_t> columns;
  columns.reserve(summary.tally.episodes.size());
  for (const Episode& episode : summary.tally.episodes) columns.push_back(episode.column);
  return columns;
}

int64_t episode_length_sum(const RolloutSummary& summary) {
  int64_t sum = 0;
  for (const Episode& episode : summary.tally.episodes) sum += episode.length;
  return sum;
}

void bind_summary(py::module_& module) {
  py::class_<RolloutSummary>(module, "RolloutSummary")
      .def_property_readonly("valid_steps",
                             [](const RolloutSummary& self) { return self.tally.valid_steps; })
      .def_property_readonly("episode_step_sum",
                             [](const RolloutSummary& self) { return self.tally.episode_step_sum; })
      .def_property_readonly("lost_episodes",
                             [](const RolloutSummary& self) { return self.tally.lost_episodes; })
      .def_property_readonly("episode_returns", &episode_returns)
      .def_property_readonly("episode_columns", &episode_columns)
      .def_property_readonly("episode_length_sum", &episode_length_sum)
      .def_readonly("oldest_version", &RolloutSummary::oldest_version)
      .def_readonly("mean_version", &RolloutSummary::mean_version)
      .def_readonly("queued_columns", &RolloutSummary::queued_columns)
      .def_readonly("dropped_columns", &RolloutSummary::dropped_columns);
}

void bind_store(py::module_& module) {
  py::class_<RolloutStore, std::shared_ptr<RolloutStore>>(module, "RolloutStore")
      .def(py::init([](Sizes observation, Sizes action, Sizes extras, Sizes state,
                       size_t unroll_length, size_t batch_size, size_t queue_limit) {
             const LeafSizes sizes{std::move(observation), std::move(action), std::move(extras),
                                   std::move(state)};
             return std::make_shared<RolloutStore>(RowLayout(sizes), unroll_length, batch_size,
                                                   queue_limit);
           }),
           py::kw_only(), py::arg("observation"), py::arg("action"), py::arg("extras"),
           py::arg("state"), py::arg("unroll_length"), py::arg("batch_size"),
           py::arg("queue_limit"))
      .def(
          "take",
          [](RolloutStore& store, const Buffers& steps, const Buffers& extras,
             const Buffers& decisions, const Buffers& transitions, const Buffers& state,
             const py::buffer& env_id) {
            Loan loan;
            const RolloutArrays arrays{loan.borrow(steps),     loan.borrow(extras),
                                       loan.borrow(decisions), loan.borrow(transitions),
                                       loan.borrow(state),     loan.borrow({env_id}).front()};
            const py::gil_scoped_release release;
            return store.take(arrays);
          },
          py::kw_only(), py::arg("steps"), py::arg("extras"), py::arg("decisions"),
          py::arg("transitions"), py::arg("state"), py::arg("env_id"));
  module.def(
      "wait_for_rollout",
      [](const std::vector<std::shared_ptr<RolloutStore>>& stores,
         const std::vector<int64_t>& min_versions, double timeout) {
        require(std::count(stores.begin(), stores.end(), nullptr) == 0);
        // Giving the GIL to the acting thread would cost more than the look.
        if (auto counts = wait_for_rollout(stores, min_versions, 0); counts || timeout <= 0) {
          return counts;
        }
        const py::gil_scoped_release release;
        return wait_for_rollout(stores, min_versions, timeout);
      },
      py::arg("stores"), py::arg("min_versions"), py::arg("timeout"));
}

void bind_game_result(py::module_& module) {
  py::class_<GameResult>(module, "GameResult")
      .def_readonly("env_id", &GameResult::env_id)
      .def_readonly("lineup", &GameResult::lineup)
      .def_readonly("returns", &GameResult::returns)
      .def_readonly("length", &GameResult::length)
      .def_readonly("is_cut", &GameResult::is_cut);
}

void set_lineups(BorrowingPool& pool, const std::vector<std::pair<int64_t, Sizes>>& pairs) {
  std::vector<Lineup> lineups;
  lineups.reserve(pairs.size());
  for (const auto& [id, policies] : pairs) lineups.push_back({id, policies});
  pool.set_lineups(std::move(lineups));
}

void bind_notice(py::module_& module) {
  py::enum_<Notice::Kind>(module, "NoticeKind")
      .value("PROGRESSED", Notice::Kind::kProgressed)
      .value("OVERDUE", Notice::Kind::kOverdue)
      .value("ANSWERED", Notice::Kind::kAnswered)
      .value("REPLACED", Notice::Kind::kReplaced)
      .value("ENDED", Notice::Kind::kEnded);
  py::class_<Notice>(module, "Notice")
      .def_readonly("kind", &Notice::kind)
      .def_readonly("group", &Notice::group)
      .def_property_readonly("text", [](const Notice& self) { return py::bytes(self.text); })
      .def_readonly("ending", &Notice::ending)
      .def_readonly("env_id", &Notice::env_id)
      .def_readonly("had_progressed", &Notice::had_progressed);
  module.attr("STEPS_OF_PROGRESS") = kStepsOfProgress;
}

void add_group(BorrowingPool& pool, int64_t id, std::shared_ptr<Link> link,
               std::vector<int64_t> env_ids, std::string initial_state, double timeout,
               const std::vector<std::array<size_t, 4>>& frame_stacks,
               std::optional<std::string> env_options) {
  std::vector<FrameStack> stacks;
  stacks.reserve(frame_stacks.size());
  for (const auto& [leaf, outer, depth, inner] : frame_stacks) {
    stacks.push_back({leaf, outer, depth, inner});
  }
  pool.add_group({id, std::move(link), std::move(env_ids), std::move(initial_state), timeout,
                  std::move(stacks), std::move(env_options)});
}

}  // namespace

void bind_pool(py::module_& module) {
  py::enum_<Stop>(module, "Stop")
      .value("CLOSED", Stop::kClosed)
      .value("DONE", Stop::kDone)
      .value("NOT_FINITE", Stop::kNotFinite);
  bind_notice(module);
  bind_summary(module);
  bind_store(module);
  bind_game_result(module);
  py::class_<BorrowingPool>(module, "ActorPool", py::multiple_inheritance())
      .def(py::init<const std::vector<PolicyParts>&, bool>(), py::arg("policies"), py::kw_only(),
           py::arg("lockstep"))
      .def("set_lineups", &set_lineups, py::arg("lineups"))
      .def("take_results", [](BorrowingPool& pool) { return pool.matchmaker().take_results(); })
      .def(
          "is_playing",
          [](BorrowingPool& pool, size_t policy) { return pool.matchmaker().is_playing(policy); },
          py::arg("policy"))
      .def("counts", &ActorPool::counts)
      .def("add_group", &add_group, py::arg("id"), py::arg("link"), py::arg("env_ids"),
           py::arg("initial_state"), py::arg("timeout"), py::arg("frame_stacks"),
           py::arg("env_options"))
      .def("set_env_options", &ActorPool::set_env_options, py::arg("json"))
      .def("remove_group", &ActorPool::remove_group, py::arg("id"))
      .def("notice_descriptor", [](BorrowingPool& pool) { return pool.notices().descriptor(); })
      .def("take_notices", [](BorrowingPool& pool) { return pool.notices().take(); })
      .def("next_batch", &ActorPool::next_batch, py::arg("timeout"), WithoutGil())
      .def("answer_with", &BorrowingPool::answer_with, py::arg("policy"), py::arg("batch"),
           py::arg("noise"))
      .def("seconds_in_policy", &BorrowingPool::seconds_in_policy)
      .def("answer", &ActorPool::answer, py::arg("policy_versions"), WithoutGil())
      .def("close", &ActorPool::close);
}

}  // namespace torchbeast
