// Stands in for NCCL. Each rank writes its buffer to shared memory, and reads the others' between
// two barriers.

// These three keep nccl.h from including headers that need the CUDA toolkit.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>

#include "cards.h"

// The most that a rank can send at once. Only the pages that it writes take memory.
constexpr size_t BUFFER_BYTES = 1ul << 30, HEADER_BYTES = 4096;

// For one rank's sends to another. They follow the buffers in the shared memory.
struct Mailbox {
  std::atomic<bool> is_full;
  size_t total_bytes;
  char data[1 << 22];
};

struct ncclComm {
  std::string name;  // of the shared memory. Empty where one thread calls for every rank, in order
  int rank, size;
  char *shared;
  long arrivals = 0;
  int splits = 0;

  template <class T = char> T *buffer(int of) const {
    return reinterpret_cast<T *>(shared + HEADER_BYTES + of * BUFFER_BYTES);
  }

  Mailbox &mailbox(int from, int to) const { return buffer<Mailbox>(size)[from * size + to]; }

  void barrier() {
    if (name.empty()) return;
    auto &arrived = *reinterpret_cast<std::atomic<long> *>(shared);
    arrived++;
    for (arrivals += size; arrived < arrivals;) usleep(50);
  }

  template <class Read> ncclResult_t exchange(const void *sent, size_t bytes, Read read) {
    if (bytes > BUFFER_BYTES) return ncclInvalidUsage;
    if (sent) memcpy(buffer(rank), sent, bytes);
    barrier();
    read();
    barrier();
    return ncclSuccess;
  }
};

namespace {

const char *last_error = "";
std::vector<float> factors;  // of the operators from ncclRedOpCreatePreMulSum

char *map_buffers(int ranks, int fd) {
  int flags = MAP_NORESERVE | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
  size_t bytes = HEADER_BYTES + ranks * BUFFER_BYTES + ranks * ranks * sizeof(Mailbox);
  if (fd >= 0 && ftruncate(fd, bytes)) abort();
  return static_cast<char *>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0));
}

ncclComm *join(const std::string &name, int size, int rank) {
  int fd = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
  auto comm = new ncclComm{name, rank, size, map_buffers(size, fd)};
  close(fd);
  comm->barrier();
  shm_unlink(name.c_str());
  return comm;
}

// Within a host, NCCL opens its peers' memory, for which it must see their cards.
bool reaches_peers(ncclComm *comm) {
  struct Location {
    size_t host;
    int card;
  };
  int device;
  cudaGetDevice(&device);
  std::vector<int> cards = visible_cards();
  Location own{host_id(), cards.at(device)};
  bool reaches = true;
  comm->exchange(&own, sizeof own, [&] {
    for (int rank = 0; rank < comm->size; rank++) {
      auto [host, card] = *comm->buffer<Location>(rank);
      reaches &= host != own.host || std::count(cards.begin(), cards.end(), card);
    }
  });
  return reaches;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    uint32_t whole;
    memcpy(&whole, &value, sizeof whole);
    bits = (whole + 0x7fff + (whole >> 16 & 1)) >> 16;  // to the nearest, and ties to even
  }

  operator float() const {
    uint32_t whole = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &whole, sizeof value);
    return value;
  }
};

// Sums of T are taken in Wide.
template <class T, class Wide = T>
void reduce(const ncclComm *comm, void *out, size_t first, size_t count, ncclRedOp_t op) {
  for (size_t i = 0; i < count; i++) {
    Wide total = comm->buffer<T>(0)[first + i];
    for (int rank = 1; rank < comm->size; rank++) {
      Wide next = comm->buffer<T>(rank)[first + i];
      if (op == ncclMax) total = std::max(total, next);
      else if (op == ncclMin) total = std::min(total, next);
      else if (op == ncclProd) total *= next;
      else total += next;
    }
    if (op == ncclAvg) total /= comm->size;
    if (op >= ncclNumOps) total *= factors[op - ncclNumOps];
    static_cast<T *>(out)[i] = T(total);
  }
}

// In the order of ncclDataType_t.
constexpr struct {
  size_t bytes;
  decltype(&reduce<float>) reduce;
} TYPES[] = {
    {1, reduce<int8_t>},          {1, reduce<uint8_t>}, {4, reduce<int32_t>},
    {4, reduce<uint32_t>},        {8, reduce<int64_t>}, {8, reduce<uint64_t>},
    {2, reduce<_Float16, float>}, {4, reduce<float>},   {8, reduce<double>},
    {2, reduce<BFloat16, float>},
};

// A send ends only once it has been received, as a large one does in NCCL. So two ranks that
// send to each other outside a group wait for ever, here as there.
struct Transfer {
  ncclComm *comm;
  int peer;
  bool sends;
  char *data;
  size_t bytes, done = 0;
  bool is_posted = false;

  // Moves it on if it can, and returns whether it has ended.
  bool advance() {
    Mailbox &box = sends ? comm->mailbox(comm->rank, peer) : comm->mailbox(peer, comm->rank);
    if (is_posted && box.is_full) return false;
    is_posted = false;
    if (done == bytes) return true;
    size_t piece = std::min(bytes - done, sizeof box.data);
    if (sends) {
      memcpy(box.data, data + done, piece);
      box.total_bytes = bytes;
      box.is_full = is_posted = true;
    } else {
      if (!box.is_full) return false;
      if (box.total_bytes != bytes) abort();  // NCCL would hang, or overrun the buffer
      memcpy(data + done, box.data, piece);
      box.is_full = false;
    }
    done += piece;
    return false;
  }
};

thread_local int open_groups = 0;
thread_local std::vector<Transfer> transfers;

// Together, but in order where several go the same way between two ranks.
ncclResult_t run_transfers() {
  while (!open_groups && !transfers.empty()) {
    std::vector<Transfer> left;
    for (Transfer &transfer : transfers) {
      bool is_behind = std::any_of(left.begin(), left.end(), [&](const Transfer &other) {
        return other.comm == transfer.comm && other.peer == transfer.peer &&
               other.sends == transfer.sends;
      });
      if (is_behind || !transfer.advance()) left.push_back(transfer);
    }
    transfers = left;
    if (!left.empty()) usleep(50);
  }
  return ncclSuccess;
}

}  // namespace

extern "C" {

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  std::random_device random;
  snprintf(id->internal, sizeof id->internal, "/stand-in-nccl-%u-%u", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
  *comm = join(id.internal, size, rank);
  if (reaches_peers(*comm)) return ncclSuccess;
  last_error = "Cuda failure 101 'invalid device ordinal'";
  return ncclUnhandledCudaError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *) {  // for DataParallel
  char *shared = map_buffers(size, -1);
  for (int rank = 0; rank < size; rank++) comms[rank] = new ncclComm{"", rank, size, shared};
  return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part, ncclConfig_t *) {
  struct Choice {
    int color, key;
  } own{color, key};
  int size = 0, rank = 0;
  comm->exchange(&own, sizeof own, [&] {
    for (int peer = 0; peer < comm->size; peer++) {
      Choice theirs = *comm->buffer<Choice>(peer);
      if (theirs.color != color) continue;
      size++;
      rank += std::pair(theirs.key, peer) < std::pair(key, comm->rank);
    }
  });
  auto name = comm->name + "-" + std::to_string(++comm->splits) + "." + std::to_string(color);
  *part = color == NCCL_SPLIT_NOCOLOR ? nullptr : join(name, size, rank);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *to) { return *to = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }
const char *ncclGetLastError(ncclComm_t) { return last_error; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return open_groups++, ncclSuccess; }
ncclResult_t ncclGroupEnd() { return open_groups--, run_transfers(); }

// Collectives

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *factor, ncclDataType_t type,
                                      ncclScalarResidence_t, ncclComm_t) {
  if (type != ncclFloat32) return ncclInvalidUsage;
  *op = ncclRedOp_t(ncclNumOps + factors.size());
  factors.push_back(*static_cast<float *>(factor));
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void *sent, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return comm->exchange(sent, count * TYPES[type].bytes,
                        [&] { TYPES[type].reduce(comm, out, 0, count, op); });
}

ncclResult_t ncclReduce(const void *sent, void *out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t) {
  // Where one thread calls for every rank, the buffers are complete only at its last call.
  static thread_local void *roots_out;
  if (comm->rank == root) roots_out = out;
  int reducer = comm->name.empty() ? comm->size - 1 : root;
  return comm->exchange(sent, count * TYPES[type].bytes, [&] {
    if (comm->rank == reducer) TYPES[type].reduce(comm, roots_out, 0, count, op);
  });
}

ncclResult_t ncclReduceScatter(const void *sent, void *out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return comm->exchange(sent, count * TYPES[type].bytes * comm->size,
                        [&] { TYPES[type].reduce(comm, out, count * comm->rank, count, op); });
}

ncclResult_t ncclAllGather(const void *sent, void *out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t) {
  size_t bytes = count * TYPES[type].bytes;
  return comm->exchange(sent, bytes, [&] {
    for (int rank = 0; rank < comm->size; rank++)
      memcpy(static_cast<char *>(out) + rank * bytes, comm->buffer(rank), bytes);
  });
}

ncclResult_t ncclBroadcast(const void *sent, void *out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t) {
  size_t bytes = count * TYPES[type].bytes;
  return comm->exchange(comm->rank == root ? sent : nullptr, bytes,
                        [&] { memcpy(out, comm->buffer(root), bytes); });
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAlltoAll(const void *sent, void *out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t) {
  size_t bytes = count * TYPES[type].bytes;
  return comm->exchange(sent, bytes * comm->size, [&] {
    for (int rank = 0; rank < comm->size; rank++)
      memcpy(static_cast<char *>(out) + rank * bytes, comm->buffer(rank) + comm->rank * bytes, bytes);
  });
}

// Between two ranks

ncclResult_t ncclSend(const void *sent, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t) {
  transfers.push_back({comm, peer, true, (char *)sent, count * TYPES[type].bytes});
  return run_transfers();
}

ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t) {
  transfers.push_back({comm, peer, false, (char *)out, count * TYPES[type].bytes});
  return run_transfers();
}

}  // extern "C"
