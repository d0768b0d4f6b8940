#include "context.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>
#include <utility>

namespace emulator {

static thread_local std::optional<std::string> configured;

extern "C" void tacho_emulator_configure(const char* settings) { configured = settings; }

Settings Settings::current() {
    Settings it;
    const std::map<std::string, std::string*> texts = {
        {"order", &it.order}, {"trace", &it.trace}, {"fail_if", &it.fail_if}, {"hang_if", &it.hang_if}};
    const std::map<std::string, long*> numbers = {{"devices", &it.devices},
                                                  {"driver", &it.driver},
                                                  {"capability", &it.capability},
                                                  {"multiprocessors", &it.multiprocessors},
                                                  {"shared_bytes", &it.shared_bytes},
                                                  {"mebibytes", &it.mebibytes},
                                                  {"reported_mebibytes", &it.reported_mebibytes},
                                                  {"wrong_mma", &it.wrong_mma}};
    const char* environment = std::getenv("TACHO_EMULATOR");
    std::istringstream all(configured.value_or(environment ? environment : ""));
    for (std::string name, value; std::getline(all, name, '=') && std::getline(all, value, ',');) {
        // A name that is not known throws, and so ends the test that misspelt it.
        if (texts.count(name)) {
            *texts.at(name) = value;
        } else {
            *numbers.at(name) = std::stol(value);
        }
    }
    return it;
}

Context*& current_context() {
    static thread_local Context* context;
    return context;
}

Result Context::enqueue(Work work) {
    if (!fault.result) (is_capturing ? captured : queue).push_back(std::move(work));
    return fault.result;
}

Result Context::query() {
    if (access(settings.hang_if.c_str(), F_OK) == 0) return NOT_READY;
    if (access(settings.fail_if.c_str(), F_OK) == 0) fault = {ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"};
    if (fault.result || queue.empty()) return fault.result;

    // The fibers, and the state of the launch under way, are the process's.
    static std::mutex one_at_a_time;
    const std::lock_guard lock(one_at_a_time);
    for (const Work& work : std::exchange(queue, {})) {
        if (!fault.result) fault = work();
    }
    return NOT_READY;
}

void Context::trace(const std::string& line) const {
    if (!settings.trace.empty()) std::ofstream(settings.trace, std::ios::app) << line << '\n';
}

}  // namespace emulator
