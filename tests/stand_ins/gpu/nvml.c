/* Stands in for libnvidia-ml.so.1. The real nvidia-ml-py loads it.
 *
 * A card's UUID says what it reads. The first row serves all of runtime.cpp's cards, and the others
 * are for the tests of the sensors.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "identity.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { IDLE = 0x1, POWER_CAP = 0x4 };

typedef struct {
  const char *uuid_prefix;
  unsigned watts, busy, counts_energy;
  uint64_t throttling;
  unsigned other_processes, others_busy;
  unsigned in_container, has_no_process_samples;
} Card;

static const Card CARDS[] = {
    {"GPU-00000000-", 100, 40, 1},
    {"GPU-a", 100, 40, 1, IDLE},
    {"GPU-b", 300, 90, 1, POWER_CAP, .other_processes = 1, .others_busy = 50},
    {"GPU-desktop", 100, 40, 1, .other_processes = 1, .others_busy = 2},
    {"GPU-container-idle", 100, 40, 1, .other_processes = 1, .in_container = 1},
    {"GPU-container-busy", 100, 90, 1, .other_processes = 1, .others_busy = 60, .in_container = 1},
    {"GPU-old", 50, 10, 0, .other_processes = 1, .has_no_process_samples = 1},
    {"GPU-virtual", 0, 20, 0},
    {"MIG-slice"},
};

#define GIVE(value) { *out = value; return SUCCESS; }

/* The system and its cards */

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
const char *nvmlErrorString(int error) { return "stand-in error"; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) GIVE(13000)
int nvmlDeviceGetCount_v2(unsigned *out) GIVE(atoi(getenv("STAND_IN_GPUS") ?: "2"))
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, const Card **out) GIVE(CARDS)
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }

int nvmlDeviceGetMemoryInfo(const Card *card, uint64_t total_and_free[2]) {
  total_and_free[0] = total_and_free[1] = 12ul << 30;  /* the smallest card's */
  return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
  strncpy(version, "stand-in", length);
  return SUCCESS;
}

static Card installed[MOST_CARDS];

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const Card **out) {
  installed[index] = CARDS[0];
  GIVE(installed + index)
}

int nvmlDeviceGetUUID(const Card *card, char *uuid, unsigned length) {
  write_uuid(uuid, card - installed);
  return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, const Card **card) {
  for (*card = CARDS; *card < CARDS + sizeof CARDS / sizeof *CARDS; ++*card)
    if (strstr(uuid, (*card)->uuid_prefix) == uuid) return SUCCESS;
  return NOT_FOUND;
}

/* Sensors. A card under a power cap is also hot, slow and on a narrow link. */

#define CAPPED (card->throttling & POWER_CAP)

int nvmlDeviceGetUtilizationRates(const Card *card, unsigned *out) GIVE(card->busy)
int nvmlDeviceGetCurrentClocksThrottleReasons(const Card *card, uint64_t *out) GIVE(card->throttling)
int nvmlDeviceGetClockInfo(const Card *card, int kind, unsigned *out) GIVE(CAPPED ? 900 : 1400)
int nvmlDeviceGetMaxClockInfo(const Card *card, int kind, unsigned *out) GIVE(1400)
int nvmlDeviceGetTemperature(const Card *card, int sensor, unsigned *out) GIVE(CAPPED ? 85 : 60)
int nvmlDeviceGetEnforcedPowerLimit(const Card *card, unsigned *out) GIVE(300000)
int nvmlDeviceGetCurrPcieLinkGeneration(const Card *card, unsigned *out) GIVE(4)
int nvmlDeviceGetCurrPcieLinkWidth(const Card *card, unsigned *out) GIVE(CAPPED ? 4 : 16)

int nvmlDeviceGetPowerUsage(const Card *card, unsigned *milliwatts) {
  *milliwatts = card->watts * 1000;
  return card->watts ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetTotalEnergyConsumption(const Card *card, uint64_t *millijoules) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *millijoules = card->watts * (now.tv_sec * 1e3 + now.tv_nsec / 1e6);
  return card->counts_energy ? SUCCESS : NOT_SUPPORTED;
}

/* Processes */

int nvmlDeviceGetComputeRunningProcesses(const Card *card, unsigned *out, void *processes) GIVE(0)

int nvmlDeviceGetComputeRunningProcesses_v3(const Card *card, unsigned *count, void *processes) {
  *count = 1 + card->other_processes;
  return processes ? SUCCESS : INSUFFICIENT_SIZE;
}

typedef struct {
  unsigned pid;
  uint64_t microseconds;
  unsigned busy, memory, encoder, decoder;
} Sample;

/* An idle process has no sample. In a container, the ids are the host's and not the caller's. */
int nvmlDeviceGetProcessUtilization(const Card *card, Sample *out, unsigned *count, uint64_t since) {
  if (card->has_no_process_samples) return NOT_SUPPORTED;
  *count = card->others_busy ? 2 : 1;
  if (!out) return INSUFFICIENT_SIZE;
  out[0] = (Sample){getpid() + card->in_container, since + 1, card->busy - card->others_busy};
  if (card->others_busy) out[1] = (Sample){getpid() + 2, since + 1, card->others_busy};
  return SUCCESS;
}
