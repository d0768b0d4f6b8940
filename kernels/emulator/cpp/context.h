// One emulated GPU: its settings, its memory, and the work that waits in its stream.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "memory.h"

namespace emulator {

// The driver's own numbers.
enum Result : uint32_t {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    ECC_UNCORRECTABLE = 214,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    STREAM_CAPTURE_UNSUPPORTED = 900,
};

struct Fault {
    Result result = SUCCESS;
    std::string cause;
};

struct Settings {
    std::string order = "forward";  // Of blocks and threads. Or `reversed`, or `shuffled`.
    std::string trace;              // A file that gets a line for each launch, capture and replay.
    std::string fail_if;            // Once this file is there, the GPU has an uncorrectable error.
    std::string hang_if;            // While this file is there, it finishes nothing.
    long devices = 1;
    long driver = 13000;
    long capability = 90;
    long multiprocessors = 2;
    long shared_bytes = 101376;  // The most that a block may have.
    long mebibytes = 4096;
    long reported_mebibytes = 0;  // If it is set, another process has taken the difference since.
    long wrong_mma = 0;           // Tensor cores take B's two words the other way round.

    // Those given to `tacho_emulator_configure` on this thread, or else the environment's.
    static Settings current();
};

using Work = std::function<Fault()>;

// Unlike a real one, each holder of the primary context has its own, so tests can share a process.
struct Context {
    Settings settings = Settings::current();
    Memory memory;
    // As on a GPU, it outlasts the call that met it.
    Fault fault;
    // Nothing is done until the host waits for it, so a host that does not wait reads stale bytes.
    std::vector<Work> queue;
    std::vector<Work> captured;
    bool is_capturing = false;

    Result enqueue(Work work);
    Result query();
    void trace(const std::string& line) const;
};

// Null if this thread has none.
Context*& current_context();

}  // namespace emulator
