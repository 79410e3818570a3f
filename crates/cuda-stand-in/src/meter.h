// Reports a kernel's accesses to memory for an audit. The compiler calls these functions before each, as it would an
// address sanitizer's.

namespace host {

struct Access { void *site, *address; unsigned long bytes; unsigned block, thread, barriers; bool is_store; };

#define REPORT(name, parameters, bytes, is_store) \
    extern "C" __attribute__((no_sanitize_address, noinline, used)) void name parameters { \
        if (!meter) return; \
        Access access = {__builtin_return_address(0), address, bytes, block.x, thread.x, barriers, is_store}; \
        record(meter, &access); \
    }
#define REPORT_BOTH(suffix, parameters, bytes) \
    REPORT(__asan_load##suffix##_noabort, parameters, bytes, false) REPORT(__asan_store##suffix##_noabort, parameters, bytes, true)
REPORT_BOTH(1, (void *address), 1)
REPORT_BOTH(2, (void *address), 2)
REPORT_BOTH(4, (void *address), 4)
REPORT_BOTH(8, (void *address), 8)
REPORT_BOTH(16, (void *address), 16)
REPORT_BOTH(N, (void *address, unsigned long bytes), bytes)
extern "C" __attribute__((no_sanitize_address)) void __asan_handle_no_return() {}

}
