// Which cards a host has, and which of them this process sees.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

#include "identity.h"

struct Model {
  std::string name;
  int major, minor, multiprocessors;
  size_t gib;
};

inline Model card_model() {
  const char *wanted = getenv("STAND_IN_CARD") ?: "A100";
  for (const Model &model :
       {Model{"A100", 8, 0, 108, 40}, {"T4", 7, 5, 40, 15}, {"RTX 5070", 12, 0, 48, 12}})
    if (model.name == wanted) return model;
  fprintf(stderr, "STAND_IN_CARD must be A100, T4 or RTX 5070, not %s\n", wanted);
  abort();
}

// The host's number for a card that is named by its number or its UUID. -1 if there is none.
inline int card_named(const std::string &name, int installed) {
  char uuid[UUID_LENGTH];
  for (int card = 0; card < installed; card++) {
    write_uuid(uuid, card);
    if (name == std::to_string(card) || name == uuid) return card;
  }
  return -1;
}

// The host's number for each of this process's devices.
inline std::vector<int> visible_cards() {
  int installed = std::min<int>(MOST_CARDS, atoi(getenv("STAND_IN_GPUS") ?: "2"));
  std::istringstream listed(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7");
  std::vector<int> cards;
  for (std::string name; getline(listed, name, ',');) {
    int card = card_named(name, installed);
    if (card < 0) break;
    cards.push_back(card);
  }
  return cards;
}
