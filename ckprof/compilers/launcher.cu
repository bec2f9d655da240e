// Calls a launcher of a user's file as if that ran on the caller's stream.
#include <setjmp.h>
#include <stdio.h>

#include <exception>
#include <type_traits>
#include <utility>

namespace ckprof {

thread_local jmp_buf* way_out;
thread_local char failure[512];

template <class Result, class... Parameters, size_t... I>
void unpack(Result (*launcher)(Parameters...), void** at, std::index_sequence<I...>) {
  auto call = [&] { return launcher(*static_cast<std::decay_t<Parameters>*>(at[I])...); };
  if constexpr (std::is_same_v<Result, cudaError_t>) {
    if (const cudaError_t error = call()) snprintf(failure, sizeof failure, "returned %s", cudaGetErrorName(error));
  } else {
    call();
  }
}

template <class Result, class... Parameters> void unpack(Result (*launcher)(Parameters...), void** at) {
  unpack(launcher, at, std::index_sequence_for<Parameters...>{});
}

template <class Launcher> void call(Launcher launcher, void** arguments) {
  jmp_buf here;
  way_out = &here;
  try {
    if (!setjmp(here)) unpack(launcher, arguments);
  } catch (const std::exception& error) {
    snprintf(failure, sizeof failure, "threw %s", error.what());
  } catch (...) {
    snprintf(failure, sizeof failure, "threw an exception");
  }
  way_out = nullptr;
}

void follow(cudaStream_t later, cudaStream_t earlier) {
  cudaEvent_t event;
  if (cudaEventCreateWithFlags(&event, cudaEventDisableTiming)) return;
  if (!cudaEventRecord(event, earlier)) cudaStreamWaitEvent(later, event);
  cudaEventDestroy(event);
}

}  // namespace ckprof

// A launcher that gives up does not take the process with it.
extern "C" void __real_abort();
template <class... Values> static void ckprof_give_up(const char* format, Values... values) {
  if (!ckprof::way_out) __real_abort();
  snprintf(ckprof::failure, sizeof ckprof::failure, format, values...);
  longjmp(*ckprof::way_out, 1);
}
extern "C" void __wrap_exit(int status) { ckprof_give_up("called exit(%d)", status); }
extern "C" void __wrap_abort() { ckprof_give_up("called %s", "abort()"); }
extern "C" void __wrap___assert_fail(const char* condition, const char* file, unsigned line, const char*) {
  ckprof_give_up("failed assert(%s) at %s:%u", condition, file, line);
}

// Says what went wrong, or nothing.
template <class Launcher> const char* ckprof_run(Launcher launcher, void** arguments, cudaStream_t stream) {
  if (!stream) stream = cudaStreamLegacy;
  ckprof::failure[0] = 0;
  ckprof::follow(cudaStreamPerThread, stream);
  ckprof::call(launcher, arguments);
  const cudaError_t error = cudaGetLastError();
  if (error && !ckprof::failure[0]) snprintf(ckprof::failure, sizeof ckprof::failure, "left %s", cudaGetErrorName(error));
  ckprof::follow(stream, cudaStreamPerThread);
  cudaGetLastError();
  return ckprof::failure;
}
