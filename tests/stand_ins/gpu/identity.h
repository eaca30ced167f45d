/* What tells one host's cards from another's, for the runtime and for NVML. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

enum { MOST_CARDS = 8, UUID_LENGTH = 41 };

static inline uint32_t host_id(void) {
  char name[256] = "";
  gethostname(name, sizeof name - 1);
  uint32_t hash = 0;
  for (const char *letter = name; *letter; letter++) hash = 31 * hash + *letter;
  return hash;
}

static inline void write_uuid(char *uuid, unsigned char card) {
  uint32_t host = host_id();
  snprintf(uuid, UUID_LENGTH, "GPU-00000000-%04x-%04x-0000-%012x", host >> 16, host & 0xffff,
           card + 1);
}
