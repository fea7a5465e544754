cmake_minimum_required(VERSION 3.24)
project(torchbeast LANGUAGES C CXX)

set(TORCHBEAST_NATIVE_GRPC AUTO CACHE STRING "Build the gRPC C++ link: ON, OFF or AUTO")
option(TORCHBEAST_DEVELOP "Build the C++ tests if possible" OFF)
# Only in CI: a newer compiler's new warning must not stop a user's set-up.
set(TORCHBEAST_WERROR "$ENV{CI}")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
include(third_party/pybind11.cmake)
include(third_party/grpc.cmake)

add_library(warnings INTERFACE)
target_compile_options(warnings INTERFACE
  -Wall -Wextra -Wpedantic -Wshadow -Wconversion $<$<BOOL:${TORCHBEAST_WERROR}>:-Werror>)

add_library(pool STATIC
  src/cc/links/bridge_link.cc
  src/cc/links/mailbox.cc
  src/cc/links/shared_memory_link.cc
  src/cc/pool/actor_pool.cc
  src/cc/pool/column_writer.cc
  src/cc/pool/env_group.cc
  src/cc/pool/frame_history.cc
  src/cc/pool/game_group.cc
  src/cc/pool/group.cc
  src/cc/pool/matchmaker.cc
  src/cc/pool/rollout_store.cc
  src/cc/pool/row_layout.cc
  src/cc/pool/wire.cc)
target_include_directories(pool PUBLIC src/cc)
target_link_libraries(pool PUBLIC Threads::Threads PRIVATE warnings)

if(TORCHBEAST_HAS_GRPC)
  add_message_library(batched_env proto/batched_env.proto)
  target_sources(pool PRIVATE src/cc/links/grpc_link.cc)
  target_link_libraries(pool PUBLIC batched_env)
  target_compile_definitions(pool PUBLIC TORCHBEAST_NATIVE_GRPC)
endif()

add_library(kernels STATIC
  src/cc/kernels/activations.cc
  src/cc/kernels/conv_dense.cc
  src/cc/kernels/dense.cc
  src/cc/kernels/frames.cc
  src/cc/kernels/losses.cc
  src/cc/kernels/newton_schulz.cc
  src/cc/kernels/products.cc
  src/cc/kernels/recurrence.cc
  src/cc/kernels/sparse_conv.cc
  src/cc/kernels/native_policy.cc)
target_include_directories(kernels PUBLIC src/cc)
target_link_libraries(kernels PRIVATE warnings)
# Otherwise a loop with a comparison is not vectorised, nor a product fused with its sum.
target_compile_options(kernels PRIVATE -fno-trapping-math -ffp-contract=fast)

pybind11_add_module(_core NO_EXTRAS
  src/cc/bindings/conv_bindings.cc
  src/cc/bindings/dense_bindings.cc
  src/cc/bindings/loss_bindings.cc
  src/cc/bindings/link_bindings.cc
  src/cc/bindings/module.cc
  src/cc/bindings/policy_bindings.cc
  src/cc/bindings/pool_bindings.cc
  src/cc/bindings/recurrence_bindings.cc)
target_link_libraries(_core PRIVATE kernels pool warnings)
if(TORCHBEAST_HAS_GRPC)
  target_sources(_core PRIVATE src/cc/bindings/server_bindings.cc src/cc/server/grpc_server.cc)
endif()

pybind11_add_module(_env_loop NO_EXTRAS src/cc/bindings/env_loop_module.cc)
target_include_directories(_env_loop PRIVATE src/cc)
target_link_libraries(_env_loop PRIVATE warnings)

if(TORCHBEAST_DEVELOP)
  include(third_party/googletest.cmake)
  if(GTest_FOUND)
    file(GLOB test_sources CONFIGURE_DEPENDS tests/cc/*_test.cc)
    add_executable(core_tests EXCLUDE_FROM_ALL ${test_sources} tests/fuzz/replies.cc)
    target_link_libraries(core_tests PRIVATE pool warnings GTest::gtest_main)
  endif()
  # For scripts/fuzz, which builds with Clang.
  add_executable(fuzz_replies EXCLUDE_FROM_ALL tests/fuzz/replies.cc)
  target_link_libraries(fuzz_replies PRIVATE pool -fsanitize=fuzzer)
endif()
