// The calls of `libcuda.so` that Tacho makes, with the rules that the real ones enforce.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <memory>

#include "threads.h"

using namespace emulator;

namespace {

struct Function {
    std::string name;
    const Kernel* kernel;
    size_t most_extra_bytes = 48 << 10;
};

struct Module {
    void* library;
    std::list<Function> functions;
};

struct LaunchAttribute {
    uint32_t id;
    alignas(8) int value[16];
};

struct LaunchConfig {
    Triple grid, block;
    uint32_t dynamic_shared_bytes;
    Context* stream;
    const LaunchAttribute* attributes;
    uint32_t attribute_count;
};

using Graph = std::vector<Work>;

constexpr uint32_t OVERLAP_ATTRIBUTE = 6;

// What stands in the way of a call that needs the thread's context, and may not be captured.
Result hindrance() {
    const Context* context = current_context();
    return !context ? INVALID_CONTEXT : context->is_capturing ? STREAM_CAPTURE_UNSUPPORTED : context->fault.result;
}

// A context has one stream, so it stands for that too.
Result enqueue(Context* stream, Work work) {
    return stream && stream == current_context() ? stream->enqueue(std::move(work)) : INVALID_CONTEXT;
}

Result copy(Context* stream, void* to, const void* from, const void* on_device, size_t bytes) {
    if (!stream || !stream->memory.find(on_device, bytes)) return INVALID_VALUE;
    stream->trace(to == on_device ? "upload " + std::to_string(bytes) : "download " + std::to_string(bytes));
    return enqueue(stream, [=] {
        if (!stream->memory.find(on_device, bytes))
            return Fault{ILLEGAL_ADDRESS, "memory was freed before it was copied"};
        std::memcpy(to, from, bytes);
        return Fault{};
    });
}

template <class T, class U> Result give(T* to, U value) {
    *to = value;
    return SUCCESS;
}

}  // namespace

#define OR_RETURN(call) \
    if (const Result result = (call)) return result

extern "C" {

Result cuInit(uint32_t) { return Settings::current().devices > 0 ? SUCCESS : NO_DEVICE; }
Result cuDriverGetVersion(int* version) { return give(version, Settings::current().driver); }
Result cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }

Result cuDeviceGetName(char* name, int length, int) {
    std::snprintf(name, length, "Emulated GPU");
    return SUCCESS;
}

Result cuDeviceGetAttribute(int* value, int attribute, int) {
    const Settings it = Settings::current();
    const std::map<int, long> values = {
        {16, it.multiprocessors}, {75, it.capability / 10}, {76, it.capability % 10}, {97, it.shared_bytes}};
    return values.count(attribute) ? give(value, values.at(attribute)) : INVALID_VALUE;
}

Result cuGetErrorString(Result result, const char** text) {
    const Context* context = current_context();
    if (context && context->fault.result == result) return give(text, context->fault.cause.c_str());
    return give(text, result == NO_DEVICE       ? "no CUDA-capable device is detected"
                      : result == OUT_OF_MEMORY ? "out of memory"
                                                : "refused");
}

Result cuDevicePrimaryCtxRetain(Context** context, int) {
    return Settings::current().mebibytes > 0 ? give(context, new Context) : OUT_OF_MEMORY;
}

Result cuDevicePrimaryCtxRelease_v2(int) {
    const std::unique_ptr<Context> context(std::exchange(current_context(), nullptr));
    if (context) context->trace("leaked " + std::to_string(context->memory.used));
    return context ? SUCCESS : INVALID_CONTEXT;
}

Result cuCtxSetCurrent(Context* context) { return give(&current_context(), context); }

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
    OR_RETURN(hindrance());
    const Context& context = *current_context();
    *total = std::max(context.settings.mebibytes, context.settings.reported_mebibytes) << 20;
    return give(free, *total - context.memory.used);
}

Result cuMemAlloc_v2(void** address, size_t bytes) {
    OR_RETURN(bytes ? hindrance() : INVALID_VALUE);
    Context& context = *current_context();
    const size_t free = (context.settings.mebibytes << 20) - context.memory.used;
    return bytes > free ? OUT_OF_MEMORY : give(address, context.memory.allocate(bytes));
}

Result cuMemFree_v2(void* address) {
    OR_RETURN(hindrance());
    return current_context()->memory.release(address) ? SUCCESS : INVALID_VALUE;
}

Result cuMemHostAlloc(void** address, size_t bytes, uint32_t) {
    OR_RETURN(hindrance());
    return give(address, std::memset(std::malloc(bytes), 0xff, bytes));
}

Result cuMemFreeHost(void* address) {
    OR_RETURN(hindrance());
    std::free(address);
    return SUCCESS;
}

Result cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Context* stream) {
    return copy(stream, to, from, to, bytes);
}
Result cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Context* stream) {
    return copy(stream, to, from, from, bytes);
}

Result cuMemsetD8Async(void* to, uint8_t byte, size_t bytes, Context* stream) {
    return enqueue(stream, [=] {
        if (!stream->memory.find(to, bytes)) return Fault{ILLEGAL_ADDRESS, "memory was set out of bounds"};
        std::memset(to, byte, bytes);
        return Fault{};
    });
}

Result cuStreamCreate(Context** stream, uint32_t) {
    OR_RETURN(hindrance());
    return give(stream, current_context());
}

Result cuStreamDestroy_v2(Context*) { return hindrance(); }

Result cuStreamQuery(Context* stream) {
    OR_RETURN(hindrance());
    return stream->query();
}

Result cuStreamBeginCapture_v2(Context* stream, int) {
    OR_RETURN(hindrance());
    stream->trace("capture");
    return give(&stream->is_capturing, true);
}

Result cuStreamEndCapture(Context* stream, Graph** graph) {
    if (!std::exchange(stream->is_capturing, false)) return INVALID_VALUE;
    return give(graph, new Graph(std::exchange(stream->captured, {})));
}

Result cuGraphInstantiateWithFlags(Graph** ready, const Graph* graph, uint64_t) {
    return give(ready, new Graph(*graph));
}

Result cuGraphDestroy(Graph* graph) {
    delete graph;
    return SUCCESS;
}

Result cuGraphExecDestroy(Graph* graph) { return cuGraphDestroy(graph); }

Result cuGraphLaunch(const Graph* graph, Context* stream) {
    stream->trace("replay " + std::to_string(graph->size()));
    for (const Work& work : *graph) OR_RETURN(enqueue(stream, work));
    return SUCCESS;
}

// The image is a shared library. Its file stays open, since the loader would take another of the same name for it.
Result cuModuleLoadData(Module** module, const Elf64_Ehdr* image) {
    OR_RETURN(hindrance());
    Elf64_Ehdr header;
    std::memcpy(&header, image, sizeof header);
    if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return INVALID_IMAGE;
    const int file = memfd_create("module", MFD_CLOEXEC);
    if (write(file, image, header.e_shoff + size_t{header.e_shnum} * header.e_shentsize) < 0) return INVALID_IMAGE;
    void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    if (!library) std::fprintf(stderr, "%s\n", dlerror());
    return library ? give(module, new Module{library, {}}) : INVALID_IMAGE;
}

Result cuModuleUnload(Module* module) {
    delete module;
    return SUCCESS;
}

Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
    const auto* kernel = static_cast<const Kernel*>(dlsym(module->library, ("kernel_" + std::string(name)).c_str()));
    return kernel ? give(function, &module->functions.emplace_back(Function{name, kernel})) : NOT_FOUND;
}

Result cuFuncSetAttribute(Function* function, int attribute, int value) {
    OR_RETURN(hindrance());
    const bool is_valid = attribute == 8 && value <= current_context()->settings.shared_bytes;
    return is_valid ? give(&function->most_extra_bytes, value) : INVALID_VALUE;
}

Result cuLaunchKernelEx(const LaunchConfig* config, const Function* function, uint8_t** arguments, void**) {
    const auto& [grid, block, extra_bytes, stream, attributes, attribute_count] = *config;
    const bool overlaps = attribute_count == 1 && attributes->id == OVERLAP_ATTRIBUTE && attributes->value[0] == 1;
    const bool is_valid = stream && grid.x - 1 < 0x7fffffff && grid.y - 1 < 0xffff && grid.z - 1 < 0xffff &&
                          block.x == function->kernel->most_threads && block.y == 1 && block.z == 1 &&
                          extra_bytes <= function->most_extra_bytes &&
                          (attribute_count == 0 || (overlaps && stream->settings.capability >= 90));
    if (!is_valid) return INVALID_VALUE;
    stream->trace("launch " + function->name + (overlaps ? " overlapping" : ""));
    // The arguments are copied now, so a graph keeps those that it was captured with.
    const Launch launch = {function->name, function->kernel,
                           grid,           block.x,
                           extra_bytes,    {arguments[0], arguments[0] + function->kernel->argument_bytes}};
    return enqueue(stream, [launch, context = stream] { return run(*context, launch); });
}
}
