/* A stand-in for libnvidia-ml.so.1, which needs a GPU. The real nvidia-ml-py loads it.
 *
 * A card's UUID says what it is:
 *   GPU-a, GPU-b  everything, at 100 W and 40%, and at 300 W and 90% under a power cap
 *   GPU-old       no energy counter
 *   GPU-virtual   no energy counter and no power reading
 *   MIG-slice     a slice of a card
 */
#include <stdint.h>
#include <string.h>
#include <time.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

typedef struct {
  const char *uuid;
  unsigned watts, busy, counts_energy;
  uint64_t throttling;
} Card;

static const Card CARDS[] = {
    {"GPU-a", 100, 40, 1, 0x1}, {"GPU-b", 300, 90, 1, 0x4}, {"GPU-old", 50, 10, 0, 0},
    {"GPU-virtual", 0, 20, 0, 0}, {"MIG-slice", 0, 0, 0, 0},
};

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }

const char *nvmlErrorString(int error) { return "stand-in error"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, const Card **card) {
  for (*card = CARDS; *card < CARDS + sizeof CARDS / sizeof *CARDS; ++*card)
    if (!strcmp(uuid, (*card)->uuid)) return SUCCESS;
  return NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(const Card *card, unsigned gpu_and_memory[2]) {
  gpu_and_memory[0] = card->busy;
  return SUCCESS;
}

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

int nvmlDeviceGetCurrentClocksThrottleReasons(const Card *card, uint64_t *reasons) {
  *reasons = card->throttling;
  return SUCCESS;
}

/* A card under a power cap is also hot, slow, on a narrow link and shared. */
#define CAPPED (card->throttling & 0x4)
#define GIVE(value) { *out = value; return SUCCESS; }

int nvmlDeviceGetClockInfo(const Card *card, int kind, unsigned *out) GIVE(CAPPED ? 900 : 1400)
int nvmlDeviceGetMaxClockInfo(const Card *card, int kind, unsigned *out) GIVE(1400)
int nvmlDeviceGetTemperature(const Card *card, int sensor, unsigned *out) GIVE(CAPPED ? 85 : 60)
int nvmlDeviceGetEnforcedPowerLimit(const Card *card, unsigned *out) GIVE(300000)
int nvmlDeviceGetCurrPcieLinkGeneration(const Card *card, unsigned *out) GIVE(4)
int nvmlDeviceGetCurrPcieLinkWidth(const Card *card, unsigned *out) GIVE(CAPPED ? 4 : 16)

int nvmlDeviceGetComputeRunningProcesses_v3(const Card *card, unsigned *count, void *processes) {
  *count = CAPPED ? 2 : 1;
  return processes ? SUCCESS : INSUFFICIENT_SIZE;
}
