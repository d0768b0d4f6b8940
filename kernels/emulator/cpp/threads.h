// Runs a launch: one block at a time, with a fiber for each thread.
#pragma once

#include <csetjmp>
#include <utility>

#include "context.h"
#include "twin/device.h"

namespace emulator {

constexpr uint32_t LANES = 32;
constexpr size_t STACK_BYTES = 64 << 10;

struct Launch {
    std::string name;
    const Kernel* kernel;
    Triple grid;
    uint32_t threads;
    size_t dynamic_shared_bytes;
    std::vector<uint8_t> arguments;
};

struct Thread {
    uint32_t number;
    uint8_t* stack;
    jmp_buf start;
    jmp_buf paused;
    bool has_started;
    bool has_joined;
    std::vector<std::pair<void*, Quad>> copies;

    bool owns(const void* address) const {
        return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(stack) < STACK_BYTES;
    }
};

struct Running {
    Context* context;
    const Launch* launch;
    Triple block;
    Thread* thread;
    // It rises with every block and every barrier. The other two are its value when they began.
    uint64_t epoch;
    uint64_t block_epoch;
    uint64_t launch_epoch;
};

extern Running running;

Fault run(Context& context, const Launch& launch);

// Ends the launch.
[[noreturn]] void fail(Result result, const char* cause);

// Waits until every lane of the warp has come with the same `work`, which is then done once for all.
void meet_warp(void (*work)(uint32_t first_thread));

}  // namespace emulator
