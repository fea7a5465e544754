// What a worker needs in C++: the loop over its single envs, and its signal handler.
// It is a module of its own, so that a worker loads neither the pool nor gRPC C++.
#include <pybind11/numpy.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstring>

#include "bindings/arrays.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

// The places in the tuple that a step returns.
enum Result : uint8_t { kObservation, kReward, kTerminated, kTruncated, kInfo, kResultSize };

bool is_contiguous(const py::array& array) {
  return (static_cast<unsigned>(array.flags()) & unsigned{py::array::c_style}) != 0;
}

// Where the envs' results go: [N] each, and `observations` [N, ...].
class Reply {
 public:
  Reply(Array<double>& reward, Array<bool>& terminated, Array<bool>& truncated,
        py::array& observations)
      : reward_(reward.mutable_data()),
        terminated_(terminated.mutable_data()),
        truncated_(truncated.mutable_data()),
        observations_(observations),
        rows_(static_cast<char*>(observations.mutable_data())) {}

  // Returns false, having written nothing, if any part needs a conversion or a complaint.
  bool write(py::ssize_t at, py::handle result) const {
    if (!PyTuple_CheckExact(result.ptr()) || PyTuple_GET_SIZE(result.ptr()) != kResultSize) {
      return false;
    }
    const auto part = [&](Result place) { return PyTuple_GET_ITEM(result.ptr(), place); };
    if (Py_TYPE(part(kObservation)) != Py_TYPE(observations_.ptr())) return false;
    const auto seen = py::reinterpret_borrow<py::array>(part(kObservation));
    const double reward = PyFloat_AsDouble(part(kReward));
    const int terminated = failed() ? 0 : PyObject_IsTrue(part(kTerminated));
    const int truncated = failed() ? 0 : PyObject_IsTrue(part(kTruncated));
    // Python meets an ordinary error again, but not a Ctrl-C.
    if (failed() && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw py::error_already_set();
    if (failed() || !is_like_a_row(seen)) {
      PyErr_Clear();
      return false;
    }
    reward_[at] = reward;
    terminated_[at] = terminated != 0;
    truncated_[at] = truncated != 0;
    const py::ssize_t size = seen.nbytes();
    std::memcpy(rows_ + (at * size), seen.data(), static_cast<size_t>(size));
    return true;
  }

 private:
  static bool failed() { return PyErr_Occurred() != nullptr; }

  bool is_like_a_row(const py::array& seen) const {
    return is_contiguous(seen) && seen.ndim() + 1 == observations_.ndim() &&
           std::equal(seen.shape(), seen.shape() + seen.ndim(), observations_.shape() + 1) &&
           seen.dtype().equal(observations_.dtype());
  }

  double* reward_;
  bool* terminated_;
  bool* truncated_;
  py::array observations_;
  char* rows_;
};

// The result of `call`, which enters Python.
template <typename Call>
py::object result_of(const Call& call) {
  PyObject* result = nullptr;
  try {
    result = call();
  } catch (...) {
    // Python is exiting, and ends a thread whose env has hung by unwinding it. Our
    // destructors must not run without the GIL, so this waits for the process to end.
    while (true) pause();
  }
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

void call_back(py::handle function, py::ssize_t at, py::handle value = {}) {
  const py::int_ position(at);
  result_of([&] {
    return PyObject_CallFunctionObjArgs(function.ptr(), position.ptr(), value.ptr(), nullptr);
  });
}

void step_each(const py::tuple& envs, const py::tuple& actions, const Array<bool>& first,
               Array<double> reward, Array<bool> terminated, Array<bool> truncated,
               py::array observations, bool takes_shortcut, const py::function& reset,
               const py::function& write, const py::function& fail) {
  const auto count = static_cast<py::ssize_t>(envs.size());
  require(actions.size() == envs.size() && first.size() == count && reward.size() == count &&
          terminated.size() == count && truncated.size() == count &&
          observations.shape(0) == count && is_contiguous(observations));
  const Reply reply(reward, terminated, truncated, observations);
  const bool* has_ended = first.data();
  const auto step = result_of([] { return PyUnicode_InternFromString("step"); });
  for (py::ssize_t at = 0; at < count; ++at) {
    try {
      if (has_ended[at]) {
        call_back(reset, at);
        continue;
      }
      const py::object result = result_of([&] {
        return PyObject_CallMethodOneArg(PyTuple_GET_ITEM(envs.ptr(), at), step.ptr(),
                                         PyTuple_GET_ITEM(actions.ptr(), at));
      });
      if (!takes_shortcut || !reply.write(at, result)) call_back(write, at, result);
    } catch (const py::error_already_set& error) {
      // Before Python 3.12, only an `except` in Python attaches the traceback.
      if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
      call_back(fail, at, error.value());
    }
  }
}

struct CaughtSignal {
  pid_t owner;
  int socket;
  struct sigaction earlier;
};

CaughtSignal& caught(int number) {
  static std::array<CaughtSignal, NSIG> all{};
  return all.at(static_cast<size_t>(number));
}

void on_signal(int number) {
  const int saved_errno = errno;
  const CaughtSignal& state = caught(number);
  if (getpid() == state.owner) {
    shutdown(state.socket, SHUT_RD);
  } else {
    sigaction(number, &state.earlier, nullptr);
    static_cast<void>(raise(number));
  }
  errno = saved_errno;
}

void catch_signal(int number, int socket) {
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  caught(number) = {getpid(), socket, {}};
  require(sigaction(number, &action, &caught(number).earlier) == 0);
}

}  // namespace
}  // namespace torchbeast

PYBIND11_MODULE(_env_loop, module) {
  module.doc() = "What a worker needs in C++. Private to torchbeast.";
  module.def("catch_signal", &torchbeast::catch_signal, py::arg("number"), py::arg("socket"));
  // An array that was converted would be written to a copy.
  module.def("step_each", &torchbeast::step_each, py::arg("envs"), py::arg("actions"),
             py::arg("first"), py::arg("reward").noconvert(), py::arg("terminated").noconvert(),
             py::arg("truncated").noconvert(), py::arg("observations").noconvert(),
             py::arg("takes_shortcut"), py::arg("reset"), py::arg("write"), py::arg("fail"));
}
