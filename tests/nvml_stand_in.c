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

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6 };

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
