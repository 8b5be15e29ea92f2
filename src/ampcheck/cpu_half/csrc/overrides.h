// This library is loaded before Paddle's, so a function defined here takes the place of theirs.
#pragma once

#include <cstring>
#include <string>
#include <vector>

namespace cpu_half {

template <typename Function>
const void* AddressOf(Function function) {
  const void* address;  // also the first word of a pointer to a non-virtual member
  std::memcpy(&address, &function, sizeof address);
  return address;
}

// Declares an override, so that UnusedOverrides() checks it.
struct Override {
  template <typename Function>
  Override(const char* name, Function function) {
    Add(name, AddressOf(function));
  }
  static void Add(const char* name, const void* address);
};

// The names of the overrides that none of Paddle's libraries calls.
std::vector<std::string> UnusedOverrides();

// Paddle's own definition of a function that is overridden here.
void* OriginalAt(const void* address);
template <typename Function>
Function Original(Function function) {
  return reinterpret_cast<Function>(OriginalAt(AddressOf(function)));
}

// Runs an entry point that Python calls. Returns nullptr, or the error message.
template <typename Body>
const char* ErrorOf(Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace cpu_half
