// Stands in for the CUDA runtime and driver. Device memory is host memory.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <dlfcn.h>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "cards.h"

namespace {

constexpr int CUDA_VERSION = 13000, HOST = -1;
constexpr size_t CONTEXT_BYTES = 256 << 20;

struct Block {
  size_t bytes;
  int device;
};

// Work takes effect at once. Only the time at which a real device would finish it lies ahead.
struct Timeline {
  double done_at = 0;  // seconds
  int priority = 0;
};

struct Device {
  bool has_context = false;
  size_t used_bytes = 0;
  Timeline default_stream, all_streams;
};

// Never destroyed, because torch frees memory in its own destructors.
auto &blocks = *new std::map<const char *, Block>;
Device devices[MOST_CARDS];
std::mutex mutex;
pid_t owner;
thread_local int current;
thread_local cudaError_t last_error;

cudaError_t fail(cudaError_t error) { return last_error = error; }

// As with the real driver, a fork of a process that has called CUDA can never call it.
template <class Action> cudaError_t call(Action action) {
  std::lock_guard guard(mutex);
  if (!owner) owner = getpid();
  if (owner != getpid()) return fail(cudaErrorInitializationError);
  if constexpr (std::is_void_v<decltype(action())>) return action(), cudaSuccess;
  else return action();
}

size_t total_bytes() { return card_model().gib << 30; }

size_t free_bytes() { return total_bytes() - CONTEXT_BYTES - devices[current].used_bytes; }

cudaError_t allocate(void **pointer, size_t bytes, int device) {
  if (device != HOST && bytes > free_bytes()) return fail(cudaErrorMemoryAllocation);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  blocks[static_cast<char *>(*pointer)] = {bytes, device};
  if (device != HOST) {
    devices[device].has_context = true;
    devices[device].used_bytes += bytes;
  }
  return cudaSuccess;
}

void release(void *pointer) {
  if (auto found = blocks.extract(static_cast<char *>(pointer))) {
    auto [bytes, device] = found.mapped();
    if (device != HOST) devices[device].used_bytes -= bytes;
    munmap(pointer, bytes + 1);
  }
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Timeline &timeline(cudaEvent_t event) { return *reinterpret_cast<Timeline *>(event); }

Timeline &timeline(cudaStream_t stream) {
  return stream ? *reinterpret_cast<Timeline *>(stream) : devices[current].default_stream;
}

void postpone(Timeline &line, double until) { line.done_at = std::max(line.done_at, until); }

cudaError_t query(const Timeline &line) {
  return line.done_at > now() ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t wait_for(const Timeline &line) {
  std::this_thread::sleep_for(std::chrono::duration<double>(line.done_at - now()));
  return call([] {});
}

int not_supported() { return cudaErrorNotSupported; }

}  // namespace

extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int *count) {
  return call([&] { return (*count = visible_cards().size()) ? cudaSuccess : cudaErrorNoDevice; });
}

cudaError_t cudaGetDevice(int *device) { return call([&] { *device = current; }); }

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    if (device < 0 || device >= int(visible_cards().size())) return fail(cudaErrorInvalidDevice);
    devices[current = device].has_context = true;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int device) {
  return call([&] {
    Model model = card_model();
    *card = {};
    snprintf(card->name, sizeof card->name, "Stand-in %s", model.name.c_str());
    card->totalGlobalMem = total_bytes();
    card->major = model.major;
    card->minor = model.minor;
    card->multiProcessorCount = model.multiprocessors;
    card->warpSize = 32;
    card->maxThreadsPerBlock = card->maxThreadsPerMultiProcessor = 1024;
    // nvml.c knows these cards by the zeros that their UUIDs begin with.
    uint32_t host = __builtin_bswap32(host_id());
    memcpy(card->uuid.bytes + 4, &host, sizeof host);
    card->uuid.bytes[15] = card->pciBusID = visible_cards().at(device) + 1;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int length, int device) {
  return call([&] { snprintf(id, length, "0000:%02x:00.0", visible_cards().at(device) + 1); });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) {
  return call([&] { *value = 0; });
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return call([&] { *can = 0; }); }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

// Memory

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  return call([&] {
    devices[current].has_context = true;
    *free = free_bytes();
    *total = total_bytes();
  });
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  return call([&] { return allocate(pointer, bytes, current); });
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned) {
  return call([&] { return allocate(pointer, bytes, HOST); });
}

cudaError_t cudaFree(void *pointer) { return call([&] { release(pointer); }); }
cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned) {
  return call([&] { blocks[static_cast<char *>(pointer)] = {bytes, HOST}; });
}

cudaError_t cudaHostUnregister(void *pointer) {
  return call([&] { blocks.erase(static_cast<char *>(pointer)); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *pointer) {
  return call([&] {
    *found = {};
    auto next = blocks.upper_bound(static_cast<const char *>(pointer));
    if (next == blocks.begin()) return;
    auto [start, block] = *std::prev(next);
    if (pointer >= start + block.bytes) return;
    found->type = block.device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    found->device = std::max(0, block.device);
  });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n, cudaMemcpyKind, cudaStream_t) {
  return call([&] { memmove(to, from, n); });
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t n, cudaStream_t) {
  return call([&] { memmove(to, from, n); });
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t n, cudaMemcpyKind) {
  return call([&] { memmove(to, from, n); }) ?: cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t n, cudaStream_t) {
  return call([&] { memset(to, value, n); });
}

// Streams

void standInKeepBusy(cudaStream_t stream, double seconds) {
  call([&] {
    double until = std::max(now(), timeline(stream).done_at) + seconds;
    postpone(timeline(stream), until);
    postpone(devices[current].all_streams, until);
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) {
  return call([&] { *least = 0, *most = -5; });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int priority) {
  return call([&] { *stream = reinterpret_cast<cudaStream_t>(new Timeline{0, priority}); });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  return call([&] { *priority = timeline(stream).priority; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return call([&] { postpone(timeline(stream), timeline(event).done_at); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
  return call([&] { *status = cudaStreamCaptureStatusNone; });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *, cudaGraph_t *, const cudaGraphNode_t **,
                                     const cudaGraphEdgeData **, size_t *) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(timeline(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(timeline(stream)); }
cudaError_t cudaDeviceSynchronize() { return wait_for(devices[current].all_streams); }

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  return call([&] { *event = reinterpret_cast<cudaEvent_t>(new Timeline); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] { timeline(event).done_at = std::max(now(), timeline(stream).done_at); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1e3 * (timeline(end).done_at - timeline(start).done_at);
  return query(timeline(end));
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete &timeline(event), cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return query(timeline(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(timeline(event)); }

// The driver

int cuInit(unsigned) { return call([] {}); }
int cuCtxGetCurrent(void **context) { return *context = &devices[current], 0; }
int cuCtxSetCurrent(void *) { return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = devices[device].has_context;
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name) ?: reinterpret_cast<void *>(not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
